"""vLLM's V1 scheduler, one step and one block at a time.

The compiled engine is compared against this, so it shares no code with jaxsim and takes no short cuts.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

GRAPH_SIZES = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16))

# (contexts of the decodes, (tokens, cached tokens) of each prefill chunk, padded tokens) -> seconds.
StepTime = Callable[[list[int], list[tuple[int, int]], int], float]


@dataclass(frozen=True)
class Request:
    arrival_s: float
    prompt_tokens: int
    output_tokens: int
    prefix_ids: Sequence[int] = ()


@dataclass(frozen=True)
class Policy:
    """Choices in place of first come, first served. The job with the least key is chosen."""

    admission_key: Callable[["Scheduler", "Job"], float]  # A tie goes to the front of the queue.
    preemption_key: Callable[["Job"], float]  # A tie goes to the last admitted.
    may_admit: Callable[["Scheduler", "Job"], bool] = lambda *_: True
    mixes: bool = True  # Prefills and decodes in one step.
    requeues_at_front: bool = True


@dataclass(frozen=True)
class Settings:
    max_num_seqs: int
    max_num_batched_tokens: int
    num_gpu_blocks: int  # Includes the placeholder.
    max_model_len: int
    block_size: int = 16
    enable_prefix_caching: bool = True
    async_scheduling: bool = True
    enable_chunked_prefill: bool = True
    long_prefill_token_threshold: int = 0
    enforce_eager: bool = False
    max_concurrency: int | None = None
    tokens_per_id: int = 16
    # Only without prefix caching, and with sliding layers a multiple of full ones. A block is then the full layers'.
    sliding_window: int = 0
    sliding_layers: int = 0
    full_layers: int = 1
    policy: Policy | None = None

    @property
    def usable_blocks(self) -> int:
        return (self.num_gpu_blocks - 1) * (1 + self.sliding_layers // self.full_layers)

    def window_blocks(self, request: Request) -> int:
        """Set aside at admission for the sliding layers, whose window may straddle one more block."""
        blocks = math.ceil((request.prompt_tokens + request.output_tokens - 1) / self.block_size)
        return (
            self.sliding_layers // self.full_layers * min(blocks, math.ceil(self.sliding_window / self.block_size) + 1)
        )


@dataclass(frozen=True)
class Outcome:
    """Lists by request are in the order given. A failed request is sent on arrival, and its other times are NaN."""

    sent_s: list[float]
    first_token_s: list[float]
    finish_s: list[float]
    failure: list[str | None]
    preemptions: list[int]
    cached_tokens: list[int]  # Hit at the first admission.
    gaps_s: list[float]  # Between consecutive tokens, request after request.
    peak_blocks: int  # The most that were in use at the end of any plan.


@dataclass(eq=False, slots=True)
class Block:
    references: int = 0
    key: tuple | None = None


class BlockPool:
    def __init__(self, usable: int) -> None:
        self.free = OrderedDict.fromkeys(Block() for _ in range(usable))
        self.copies: dict[tuple, list[Block]] = {}  # By key, earliest registered first.

    def lookup(self, key: tuple) -> Block | None:
        return self.copies[key][0] if key in self.copies else None

    def register(self, block: Block, key: tuple) -> None:
        block.key = key
        self.copies.setdefault(key, []).append(block)

    def share(self, block: Block) -> None:
        if block.references == 0:
            del self.free[block]
        block.references += 1

    def allocate(self) -> Block:
        block, _ = self.free.popitem(last=False)
        if block.key is not None:
            self.copies[block.key].remove(block)
            if not self.copies[block.key]:
                del self.copies[block.key]
        block.key, block.references = None, 1
        return block

    def release(self, block: Block) -> None:
        block.references -= 1
        if block.references == 0:
            self.free[block] = None


@dataclass(eq=False)
class Job:
    """A request and how far it has got."""

    number: int
    request: Request
    prefixes: list[int]  # Entry j names the whole of prefix_ids[: j + 1].
    failure: str | None
    sent_s: float
    computed: int = 0  # Tokens whose KV is computed or planned.
    sampled: int = 0  # Output tokens, including any in flight.
    sampled_before_plan: int = 0
    decoding: bool = False
    blocks: list[Block] = field(default_factory=list)
    window: list[Block] = field(default_factory=list)
    token_times_s: list[float] = field(default_factory=list)
    preemptions: int = 0
    cached_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.request.prompt_tokens + self.sampled

    @property
    def all_sampled(self) -> bool:
        return self.sampled == self.request.output_tokens


@dataclass
class Step:
    decode_contexts: list[int] = field(default_factory=list)
    chunks: list[tuple[int, int]] = field(default_factory=list)
    sampling: list[Job] = field(default_factory=list)  # In running order.
    tokens: int = 0


class Scheduler:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.policy = settings, settings.policy
        self.mixes = self.policy is None or self.policy.mixes
        self.pool = BlockPool(settings.usable_blocks)
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self.peak_blocks = 0

    def plan(self) -> Step | None:
        step = Step()
        if self.policy is not None:
            self.plan_by_policy(step)
        elif not self.serve_running(step):
            self.admit_waiting(step)
        self.peak_blocks = max(self.peak_blocks, self.settings.usable_blocks - len(self.pool.free))
        return step if step.tokens else None

    def serve_running(self, step: Step) -> bool:
        """Pass A. Returns whether it preempted anything."""
        preempted = False
        position = 0
        while position < len(self.running) and self.budget(step) > 0:
            job = self.running[position]
            position += 1
            if job.all_sampled or not self.is_ready(job):
                continue
            room = self.settings.max_model_len - 1 - job.computed
            tokens = min(self.under_threshold(job.tokens - job.computed), self.budget(step), room)
            while self.blocks_for(job.computed + tokens) - len(job.blocks) > len(self.pool.free):
                victim = self.running[-1]
                self.preempt(victim)
                preempted = True
                if victim is job:
                    return True
            self.grant(step, job, tokens)
        return preempted

    def plan_by_policy(self, step: Step) -> None:
        for job in [*self.running, *self.waiting]:
            job.sampled_before_plan = job.sampled
        if not self.mixes:
            for job in self.running:
                if not job.decoding:
                    self.grant(step, job, min(job.tokens - job.computed, self.budget(step)))
            self.admit_waiting(step)
            if step.tokens:
                return
        preempted = False
        while self.blocks_wanted() > len(self.pool.free):
            self.preempt(min(reversed(self.running), key=self.policy.preemption_key))
            preempted = True
        assert not self.serve_running(step)
        if self.mixes and not preempted:
            self.admit_waiting(step)

    def blocks_wanted(self) -> int:
        """By the running requests, for their next step."""
        budget, blocks = self.settings.max_num_batched_tokens, 0
        for job in self.running:
            if not job.all_sampled and self.is_ready(job):
                tokens = min(job.tokens - job.computed, budget)
                budget -= tokens
                blocks += self.blocks_for(job.computed + tokens) - len(job.blocks)
        return blocks

    def is_ready(self, job: Job) -> bool:
        return True

    def admit_waiting(self, step: Step) -> None:
        """Pass B."""
        while self.waiting and self.budget(step) > 0 and len(self.running) < self.settings.max_num_seqs:
            if not self.admit(step, self.next_waiting()):
                return

    def next_waiting(self) -> Job:
        if self.policy is None:
            return self.waiting[0]
        return min(self.waiting, key=lambda job: self.policy.admission_key(self, job))

    def admit(self, step: Step, job: Job) -> bool:
        hits = self.cache_hits(job)
        tokens = self.under_threshold(job.tokens - len(hits) * self.settings.block_size)
        if (tokens > self.budget(step) and not self.settings.enable_chunked_prefill) or not self.has_room(job, hits):
            return False
        self.running.append(self.take(job, hits))
        self.grant(step, job, min(tokens, self.budget(step)))
        return True

    def has_room(self, job: Job, hits: list[Block]) -> bool:
        if self.policy is not None and self.running and not self.policy.may_admit(self, job):
            return False
        needed = self.blocks_for(job.tokens) - len(hits) + self.settings.window_blocks(job.request)
        return needed + sum(block.references == 0 for block in hits) <= len(self.pool.free)

    def take(self, job: Job, hits: list[Block]) -> Job:
        self.waiting.remove(job)
        for block in hits:
            self.pool.share(block)
        job.window = [self.pool.allocate() for _ in range(self.settings.window_blocks(job.request))]
        job.blocks, job.computed = hits, len(hits) * self.settings.block_size
        if job.preemptions == 0:
            job.cached_tokens = job.computed
        return job

    def extend(self, job: Job, before: int, after: int) -> None:
        while len(job.blocks) < self.blocks_for(after):
            job.blocks.append(self.pool.allocate())
        if self.settings.enable_prefix_caching:
            # vLLM registers a block that a token in flight completes a step later. Nobody can tell: only its own
            # request can hit it, and only after releasing it.
            for index in range(before // self.settings.block_size, after // self.settings.block_size):
                self.pool.register(job.blocks[index], self.key(job, index))

    def grant(self, step: Step, job: Job, tokens: int) -> None:
        before, after = job.computed, job.computed + tokens
        self.extend(job, before, after)
        if job.decoding:
            step.decode_contexts.append(before)
        else:
            step.chunks.append((tokens, before))
        step.tokens += tokens
        job.computed = after
        if job.computed == job.tokens:
            job.sampled += 1
            job.decoding = True
            step.sampling.append(job)

    def preempt(self, job: Job) -> None:
        self.release(job)
        job.computed, job.decoding = 0, False
        job.preemptions += 1
        if job.all_sampled:
            return
        if self.policy is None or self.policy.requeues_at_front:
            self.waiting.appendleft(job)
        else:
            self.waiting.append(job)

    def release(self, job: Job) -> None:
        self.running.remove(job)
        self.release_blocks(job)

    def finish(self, job: Job) -> None:
        self.release(job)

    def release_blocks(self, job: Job) -> None:
        for blocks in (job.blocks, job.window):
            while blocks:
                self.pool.release(blocks.pop())

    def delivery_order(self, step: Step) -> list[Job]:
        """That in which the requests were sent."""
        return sorted(step.sampling, key=lambda job: (job.request.arrival_s, job.number))

    def handle_result(self, step: Step, now_s: float) -> list[Job]:
        """Deliver the step's tokens. Returns the jobs that finished."""
        finished = []
        for job in self.delivery_order(step):
            job.token_times_s.append(now_s)
            if len(job.token_times_s) == job.request.output_tokens:
                finished.append(job)
                if job in self.running:  # It may have been preempted with its last token in flight.
                    self.finish(job)
        return finished

    def cache_hits(self, job: Job) -> list[Block]:
        hits = []
        for index in range((job.tokens - 1) // self.settings.block_size):  # The last token is always recomputed.
            block = self.pool.lookup(self.key(job, index))
            if block is None:
                break
            hits.append(block)
        return hits

    def key(self, job: Job, block_index: int) -> tuple:
        """The identity of the block's last token, which stands for all the tokens up to it."""
        token = (block_index + 1) * self.settings.block_size - 1
        id_index = token // self.settings.tokens_per_id
        if token < job.request.prompt_tokens and id_index < len(job.prefixes):
            return job.prefixes[id_index], token
        return job, token

    def budget(self, step: Step) -> int:
        return self.settings.max_num_batched_tokens - step.tokens

    def under_threshold(self, tokens: int) -> int:
        return min(tokens, self.settings.long_prefill_token_threshold or tokens)

    def blocks_for(self, tokens: int) -> int:
        return math.ceil(tokens / self.settings.block_size)


class Client:
    """Sends requests in order of arrival, each once it has a place."""

    def __init__(self, jobs: list[Job], max_concurrency: int | None) -> None:
        self.unsent = deque(sorted(jobs, key=lambda job: job.request.arrival_s))
        self.places_free_since_s = deque([-math.inf] * (max_concurrency or len(jobs)))

    def next_send_s(self) -> float:
        if not self.unsent or not self.places_free_since_s:
            return math.inf
        return max(self.unsent[0].request.arrival_s, self.places_free_since_s[0])

    def send_until(self, now_s: float) -> list[Job]:
        sent = []
        while self.next_send_s() <= now_s:
            self.unsent[0].sent_s = self.next_send_s()
            self.places_free_since_s.popleft()
            sent.append(self.unsent.popleft())
        return sent

    def free_places(self, count: int, now_s: float) -> None:
        self.places_free_since_s.extend([now_s] * count)


def padded_tokens(tokens: int, settings: Settings) -> int:
    if settings.enforce_eager:
        return tokens
    cap = min(2 * settings.max_num_seqs, settings.max_num_batched_tokens)
    return next((size for size in GRAPH_SIZES if tokens <= size <= cap), tokens)


def failure_of(request: Request, settings: Settings) -> str | None:
    tokens = request.prompt_tokens + request.output_tokens
    if request.prompt_tokens == 0 or request.output_tokens == 0:
        return "empty"
    if tokens > settings.max_model_len:
        return "too_long"
    if math.ceil((tokens - 1) / settings.block_size) + settings.window_blocks(request) > settings.usable_blocks:
        return "exceeds_kv"
    return None


def make_jobs(requests: Sequence[Request], settings: Settings) -> list[Job]:
    names: dict[tuple[int | None, int], int] = {}
    jobs = []
    for request in requests:
        prefixes: list[int] = []
        for prefix_id in request.prefix_ids:
            prefixes.append(names.setdefault((prefixes[-1] if prefixes else None, prefix_id), len(names)))
        jobs.append(Job(len(jobs), request, prefixes, failure_of(request, settings), sent_s=request.arrival_s))
    return jobs


def run(requests: Sequence[Request], settings: Settings, step_s: StepTime) -> Outcome:
    jobs = make_jobs(requests, settings)
    client = Client([job for job in jobs if job.failure is None], settings.max_concurrency)
    scheduler = Scheduler(settings)
    now_s = -math.inf
    starting = None  # With async scheduling, the step that was planned earlier and starts now.
    while client.unsent or scheduler.waiting or scheduler.running or starting:
        scheduler.waiting.extend(client.send_until(now_s))
        planned = scheduler.plan()
        if not planned and not starting:
            if scheduler.waiting or scheduler.running:
                raise ValueError("Stuck. Without chunked prefill, the token budget must cover max_model_len.")
            now_s = client.next_send_s()
        step, starting = (starting, planned) if settings.async_scheduling else (planned, None)
        if step:
            now_s += step_s(step.decode_contexts, step.chunks, padded_tokens(step.tokens, settings))
            client.free_places(len(scheduler.handle_result(step, now_s)), now_s)
    times_s = [job.token_times_s or [math.nan] for job in jobs]
    return Outcome(
        sent_s=[job.sent_s for job in jobs],
        first_token_s=[times[0] for times in times_s],
        finish_s=[times[-1] for times in times_s],
        failure=[job.failure for job in jobs],
        preemptions=[job.preemptions for job in jobs],
        cached_tokens=[job.cached_tokens for job in jobs],
        gaps_s=[later - earlier for times in times_s for earlier, later in pairwise(times)],
        peak_blocks=scheduler.peak_blocks,
    )
