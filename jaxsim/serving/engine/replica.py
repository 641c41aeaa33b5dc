"""The state that planning a step and running it share."""

import jax.numpy as jnp
from jaxtyping import Array

from jaxsim.kernel import Machine, Memory, Part, Register
from jaxsim.serving.engine.decodes import Decodes
from jaxsim.serving.engine.kv_cache import KvCache
from jaxsim.serving.engine.request_list import RequestList
from jaxsim.serving.engine.schedule_log import Recorder
from jaxsim.serving.scheduler import MAX_NUM_SEQS, Scheduler
from jaxsim.workload import Workload


class Replica(Part):
    """A running request is in `prefill_list`, in `decodes`, or in `finished_list`. Both lists are in running order."""

    step = Register(0)  # The step being planned.
    now_s = Register(0.0)  # When it will start.
    prefills = Register(0)
    finished = Register(0)  # Requests whose last token is planned, but which still hold a slot and blocks.

    def __init__(self, machine: Machine, scheduler: Scheduler, workload: Workload, log_rows: int) -> None:
        super().__init__(machine)
        self.scheduler, self.workload, capacity = scheduler, workload, len(workload)
        self.requests = RequestList(machine, capacity)
        self.decodes = Decodes(machine, scheduler, capacity)
        self.kv = KvCache(machine, scheduler, capacity, workload.prefixes)
        self.log = Recorder(machine, capacity, log_rows)

        def memory(dtype: type, *shape: int) -> Memory:
            return Memory(machine, jnp.zeros(shape, dtype))

        slots = min(capacity, MAX_NUM_SEQS)
        self.prefill_list = memory(jnp.int32, slots, 3)  # Request, tokens and computed tokens.
        self.finished_list = memory(jnp.int32, slots)
        self.tokens = Memory(machine, jnp.asarray(workload.prompt_tokens))  # Prompt and generated, at admission.
        self.scheduled_s, self.first_token_s, self.last_token_s = (memory(jnp.float64, capacity) for _ in range(3))
        self.cached_tokens, self.preemptions = memory(jnp.int32, capacity), memory(jnp.int32, capacity)
        self.load = memory(jnp.int32, 2 * capacity, 3)

    @property
    def idle(self) -> Array:
        return self.requests.running + self.requests.waiting == 0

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

    def sample_load(self, row: Array) -> None:
        self.load[row] = jnp.stack([self.requests.running, self.requests.waiting, self.kv.whole_blocks(self.kv.used)])
