"""One rank's state, which planning a step and running it share."""

import jax.numpy as jnp
from jaxtyping import Array

from jaxsim.event_loop import Bank, Envelopes, Machine, Mailbox, Memory, Part, Register
from jaxsim.serving.cluster import Pool
from jaxsim.serving.engine.decodes import Decodes
from jaxsim.serving.engine.kv_cache import KvCache
from jaxsim.serving.engine.request_list import RequestList
from jaxsim.serving.engine.router import WAITING_WEIGHT
from jaxsim.workload import Workload

# What `Replica.lane` holds once a request has stopped decoding.
FINISHING, RELEASED = -1, -2


class Replica(Part):
    """A running request is in `prefill_list`, in `decodes`, or in `results`. The list is in running order.

    Without async scheduling, a pipeline skips a decode until its token returns. So the decodes form a lane for each
    stage, and the steps take the lanes in turn.
    """

    prefills = Register(0)
    assigned = Register(0)  # Requests dispatched to it and not yet answered.
    peak_blocks = Register(0)
    tokeniser_free_s = Register(-jnp.inf)

    def __init__(self, machine: Machine, pool: Pool, workload: Workload, is_disaggregated: bool) -> None:
        super().__init__(machine)
        self.scheduler, self.workload, capacity = pool.scheduler, workload, len(workload)
        self.lanes = 1 if pool.scheduler.async_scheduling else pool.stages
        self.bank, self.lane_bank = Bank(machine, pool.most_ranks), Bank(machine, pool.most_ranks * self.lanes)
        slots = min(1 << (capacity - 1).bit_length(), pool.padded.sequences)
        self.requests = RequestList(self.bank, capacity)
        self.decodes = Decodes(self.lane_bank, pool.scheduler, capacity, slots)
        self.kv = KvCache(self.bank, pool.scheduler, capacity, workload.prefixes)
        self.prefill_list = self.bank.memory(jnp.zeros((slots, 3), jnp.int32))  # Request, tokens and computed tokens.

        envelopes = Envelopes(machine, capacity)
        self.arrivals = Mailbox(envelopes)
        self.results = Mailbox(envelopes)  # Those whose last token is planned, by the turn in which it is handled.
        self.transfers = Mailbox(envelopes) if is_disaggregated else None  # By when they land.

        def by_request(dtype: type) -> Memory:
            return Memory(machine, jnp.zeros(capacity, dtype))

        self.tokens = Memory(machine, jnp.asarray(workload.prompt_tokens))  # Prompt and generated, at admission.
        self.scheduled_s, self.first_token_s, self.last_token_s = (by_request(jnp.float64) for _ in range(3))
        self.cached_tokens, self.preemptions = by_request(jnp.int32), by_request(jnp.int32)
        self.lane = by_request(jnp.int16)
        self.load = Memory(machine, jnp.zeros((2 * capacity, 3), jnp.int32))

    def hold_with(self, *parts: Part) -> None:
        mailboxes = self.arrivals, self.results, self.transfers
        self.bank.hold(self, self.requests, self.kv, self.kv.queue, *mailboxes, *parts)

    def select_lane(self, lane: Array) -> None:
        self.lane_bank.select(self.bank.index * self.lanes + lane)

    @property
    def score(self) -> Array:
        """vLLM's measure of load. Whatever was dispatched and is not running counts as waiting."""
        return WAITING_WEIGHT * (self.assigned - self.requests.running) + self.requests.running

    def prompt_tokens(self, request: Array) -> Array:
        return self.machine.read(self.workload.prompt_tokens, request)

    def final_context(self, request: Array) -> Array:
        """The last token is never fed back, so it has no KV."""
        return self.prompt_tokens(request) + self.machine.read(self.workload.output_tokens, request) - 1

    def release(self, request: Array, computed: Array | None = None, comes_back: Array | None = None) -> None:
        """Free the request's KV, which by default is all that it will ever have."""
        final_context = self.final_context(request)
        self.kv.free += self.scheduler.window_blocks(final_context)
        self.kv.release(request, self.tokens[request], final_context if computed is None else computed, comes_back)

    def note_peak(self) -> None:
        self.peak_blocks = jnp.maximum(self.peak_blocks, self.kv.used)

    def sample_load(self, row: Array) -> None:
        self.load[row] = jnp.stack([self.requests.running, self.requests.waiting, self.kv.whole_blocks(self.kv.used)])
