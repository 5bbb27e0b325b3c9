"""The token limit of a run, enforced so that the finished episodes are an unbiased sample."""

from fairgrid.evaluation.policies.base import Item, Reply


class TokenBudget:
    """Admission control for the requests of a run with `max_tokens_total`.

    Short episodes finish first, so stopping many concurrent episodes would censor the long ones. An item
    therefore starts beside others only if the remaining tokens cover the worst case of all of them. Near the
    limit, items run one at a time, and the run stops where a sequential run would.

    Args:
        limit: The maximum total of prompt and completion tokens, over all sessions of the run.
        used_tokens: The tokens of earlier sessions.
        request_tokens: The most tokens that one of their requests is known to have used, or 0.
        max_item_requests: The maximum number of requests for one item.
        has_growing_prompts: Whether an item must finish before the size of a request is known.
        can_interrupt: Whether an unfinished item's replies are logged. If not, a started item is finished.
    """

    def __init__(
        self,
        limit: int,
        used_tokens: int,
        request_tokens: int,
        max_item_requests: int,
        *,
        has_growing_prompts: bool = False,
        can_interrupt: bool = True,
    ) -> None:
        self.limit, self.used_tokens, self._request_tokens = limit, used_tokens, request_tokens
        self._max_item_requests, self._can_interrupt = max_item_requests, can_interrupt
        self._awaits_first_item, self._lacks_usage = has_growing_prompts, False
        self._reservations, self._reserved_requests = dict[Item, int](), 0

    def can_afford(self, request_count: int) -> bool:
        """Return whether `request_count` more requests of the largest size so far fit in the limit."""
        expected_tokens = self.used_tokens + request_count * max(self._request_tokens, 1)
        return not self._lacks_usage and expected_tokens <= self.limit

    def can_continue_item(self, pending_count: int) -> bool:
        """Return whether an open item may send a request, in addition to `pending_count` unanswered ones."""
        return not self._can_interrupt or self.can_afford(pending_count + 1)

    def can_start_item(self) -> bool:
        """Return whether another item may be opened."""
        if not self._reservations:
            return self.can_afford(1)
        is_calibrated = self._request_tokens > 0 and not self._awaits_first_item
        return is_calibrated and self.can_afford(self._reserved_requests + self._max_item_requests)

    def reserve_requests(self, item: Item) -> None:
        """Reserve the maximum number of requests for the new `item`."""
        self._reservations[item] = self._max_item_requests
        self._reserved_requests += self._max_item_requests

    def record_reply(self, item: Item, reply: Reply) -> None:
        """Count the tokens of `reply` against the limit and the reservation of `item`."""
        tokens = reply.prompt_tokens + reply.completion_tokens
        self.used_tokens, self._request_tokens = self.used_tokens + tokens, max(self._request_tokens, tokens)
        self._lacks_usage |= not tokens
        if self._reservations[item]:
            self._reservations[item] -= 1
            self._reserved_requests -= 1

    def release_item(self, item: Item) -> None:
        """Release the reservation of an item that finished or failed."""
        self._reserved_requests -= self._reservations.pop(item)
        self._awaits_first_item &= not item.done

    @property
    def is_exhausted(self) -> bool:
        return not self.can_afford(1)

    def covers_items(self, item_count: int) -> bool:
        """Return whether the whole limit covers the worst case of `item_count` items."""
        return item_count * self._max_item_requests * self._request_tokens <= self.limit

    def describe_stop(self) -> str:
        """Return why the run stopped, and how to change the options that continue it."""
        if self._lacks_usage:
            return "the server reported no token usage, so --max-tokens-total cannot be enforced; remove it"
        return (
            f"the run used {self.used_tokens:,} tokens, and another request could exceed --max-tokens-total "
            f"{self.limit:,}; raise or remove it"
        )
