"""A scheduling policy from outside the package, which differs from vLLM's in every choice."""

from dataclasses import dataclass

from jaxsim.serving.schedulers import SchedulingPolicy


@dataclass(frozen=True)
class ShortestPromptFirst(SchedulingPolicy):
    """Prefills run alone, shortest prompt first. The longest prompt is preempted, to the back of the queue."""

    name = "shortest-prompt-first"
    mixes_prefills_and_decodes = False
    requeues_at_front = False

    def next_to_admit(self, rank):
        return rank.waiting_with_least(rank.prompt_tokens)

    def next_to_preempt(self, rank):
        return rank.running_with_least(lambda request: -rank.prompt_tokens(request))

    def steps_held(self, rank, steps):
        return steps  # Decoding changes no prompt, and frees no block.
