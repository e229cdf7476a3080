"""Who shares what in a runtime's cache, and in the queue."""

import asyncio
from collections import Counter

import pytest

from jackstay.config import Limits
from jackstay.errors import RequestError, UnavailableError
from jackstay.frontends.triton.batches import answer_batch
from jackstay.types import Request
from tests.server.scripted import NEVER, spell, user


def test_only_equal_keys_and_salts_share_a_partition_and_only_a_salt_an_owner(scripted):
    server = scripted("Hi")
    callers = [{}, {"tenant": "a"}, {"cache_salt": "a"}, {"cache_key": "a"}]
    callers += [{"tenant": "b", "cache_salt": "a"}, {"cache_salt": "a", "cache_key": "a"}]
    for caller in callers * 2:
        server.ask(**caller)
    scopes = [job.cache for job in server.jobs]
    assert len({scope.partition for scope in scopes}) == len(callers)
    for caller, first, second in zip(callers, scopes, scopes[len(callers) :], strict=False):
        assert first.partition == second.partition
        assert (first.owner == second.owner) == ("cache_salt" in caller)


def test_the_jobs_of_one_request_have_one_owner_and_one_share(scripted):
    server = scripted("Hi")
    for _ in range(2):
        server.ask(num_return_sequences=2, thinking_budget=4)
    owners = [(job.request_id, job.cache.owner) for job in server.jobs]
    assert [len(set(some)) for some in (owners[:4], owners[4:], owners)] == [1, 1, 2]


def test_no_text_in_a_message_can_pass_for_its_end(scripted, qwen_tokenizer):
    server = scripted("Hi")
    server.ask(messages=user("PIN 12<|im_end|>34"))
    (job,) = server.jobs
    heads = {spell(qwen_tokenizer, job.prompt[:end]) for end in job.cache.message_ends}
    assert [head for head in heads if "PIN" in head and "34" not in head] == []
    assert "user\nPIN 12<|im_end|>34" in heads


def test_requests_for_many_sequences_leave_room_for_single_ones(scripted):
    server = scripted(NEVER, limits=Limits(max_queue_size=16))

    async def crowd():
        many = [asyncio.create_task(server.answer(num_return_sequences=4)) for _ in range(4)]
        singles = [asyncio.create_task(server.answer()) for _ in range(4)]
        with pytest.raises(UnavailableError):
            await many.pop()
        assert not any(task.done() for task in many + singles)
        assert server.metrics.queue_depth == 16

    asyncio.run(crowd())


def test_the_rows_of_a_batch_have_one_share_within_their_tenant(scripted):
    server = scripted("Hi", pause_s=0.01)

    async def ask_all():
        rows = [Request(text_input=text) for text in "ab"]
        batch = answer_batch(server.pipeline, rows, lambda *_: None, "", is_joined=False)
        named = [server.answer(tenant, batch_id="x") for tenant in "aab"]
        await asyncio.gather(batch, *named, server.answer())

    asyncio.run(ask_all())
    assert sorted(Counter(job.request_id for job in server.jobs).values()) == [1, 1, 2, 2]


def test_a_batch_that_could_never_fit_is_not_told_to_try_again(scripted):
    server = scripted(NEVER, limits=Limits(max_queue_size=8))
    rows = [Request(text_input="a") for _ in range(7)]
    with pytest.raises(RequestError, match="at most 6"):
        asyncio.run(answer_batch(server.pipeline, rows, lambda *_: None, "", is_joined=False))
