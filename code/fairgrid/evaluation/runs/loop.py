"""The request loop. Items stay in the calling thread, and only the requests run in worker threads."""

import queue
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from contextlib import nullcontext
from multiprocessing.pool import ThreadPool

from fairgrid.evaluation.policies.base import Item, NoReplyError, Policy, Reply, Request
from fairgrid.evaluation.runs.budget import TokenBudget

_MAX_CONSECUTIVE_FAILURES = 3  # of whole requests; after that no new item is started


def iter_replies[AnyItem: Item](
    items: Iterable[AnyItem],
    policy: Policy,
    batch_size: int,
    concurrency: int,
    budget: TokenBudget | None = None,
) -> Generator[tuple[AnyItem, Reply | NoReplyError], None, None]:
    """Query `policy` for each item until the item is done or a request for it fails.

    Args:
        items: Consumed lazily, so that at most `batch_size * concurrency` are open.
        policy: The policy to query.
        batch_size: The maximum number of items in a request.
        concurrency: The maximum number of requests in flight.
        budget: Limits the requests. When it is exhausted, iteration ends with items unfinished.

    Yields:
        An item with its reply or failure. Pass a reply to `item.apply_reply` before the next iteration.
    """
    unstarted, ready = iter(items), deque[AnyItem]()
    responses = queue.SimpleQueue[tuple[list[AnyItem], Sequence[Reply | NoReplyError] | BaseException]]()
    in_flight_count = in_flight_item_count = failure_count = 0

    def fill_batch() -> list[AnyItem]:
        batch = list[AnyItem]()
        while ready and len(batch) < batch_size:
            if budget and not budget.can_continue_item(in_flight_item_count + len(batch)):
                return batch
            batch.append(ready.popleft())
        while len(batch) < batch_size and failure_count < _MAX_CONSECUTIVE_FAILURES:
            if (budget and not budget.can_start_item()) or (item := next(unstarted, None)) is None:
                break
            batch.append(item)
            if budget:
                budget.reserve_requests(item)
        return batch

    def send_request(batch: list[AnyItem], request: Request) -> None:
        try:
            responses.put((batch, request()))
        except NoReplyError as error:
            responses.put((batch, [error] * len(batch)))
        except BaseException as error:  # re-raised below; the pool would swallow it and `get` would block
            responses.put((batch, error))

    # Unlike an executor's, these threads do not delay Ctrl-C until a slow server responds.
    with ThreadPool(concurrency) if concurrency > 1 else nullcontext() as pool:
        while True:
            while in_flight_count < concurrency and (batch := fill_batch()):
                in_flight_count += 1
                in_flight_item_count += len(batch)
                if pool:
                    pool.apply_async(send_request, (batch, policy.prepare_request(batch)))
                else:
                    send_request(batch, policy.prepare_request(batch))
            if not in_flight_count:
                return
            batch, replies = responses.get()
            if isinstance(replies, BaseException):
                raise replies
            in_flight_count, failure_count = in_flight_count - 1, failure_count + 1
            in_flight_item_count -= len(batch)
            for item, reply in zip(batch, replies, strict=True):
                if isinstance(reply, Reply):
                    if budget:
                        budget.record_reply(item, reply)
                    reply = item.detect_failure(reply) or reply
                yield item, reply
                if isinstance(reply, Reply):
                    failure_count = 0
                if isinstance(reply, Reply) and not item.done:
                    ready.append(item)
                elif budget:
                    budget.release_item(item)
