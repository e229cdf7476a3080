"""Where a request's quotes come from, and how their offsets come back."""

import pytest

from jackstay.errors import CheckFailedError, RequestError
from tests.server.scripted import guided, user

QUOTES = guided("json_schema", {"type": "array", "items": {"type": "string", "format": "quote"}})
CHAT = [*user("Bo was first"), {"role": "assistant", "content": "Bo"}, *user("Then Ida came")]


@pytest.mark.parametrize(
    ("inputs", "start"),
    [
        ({"text_input": "Is Ida in?"}, 3),
        ({"messages": CHAT}, 5),
        ({"messages": user([{"type": "text", "text": t} for t in ("Hello", "Ida")])}, 6),
        ({"messages": CHAT, "quote_source": "Ida"}, 0),
    ],
    ids=["prompt", "chat", "parts", "given"],
)
def test_the_reply_has_the_offsets_of_each_quote(scripted, stream, inputs, start):
    reply = scripted('["Ida"]').ask(stream=stream, **inputs, **QUOTES)
    spans = [span for piece in reply.pieces for span in piece.quotes]
    assert spans == [{"pointer": "/0", "start": start, "end": start + 3}]


def test_a_text_from_elsewhere_is_never_a_success(scripted, stream):
    server = scripted('["Bo"]')
    assert server.ask(stream=stream, text_input="Bo", **QUOTES).text == '["Bo"]'
    with pytest.raises(CheckFailedError, match="quote"):
        server.ask(stream=stream, messages=CHAT, **QUOTES)


def test_quotes_need_a_source(scripted):
    with pytest.raises(RequestError, match="quote_source"):
        scripted("[]").ask(messages=[{"role": "system", "content": "Hello"}], **QUOTES)


@pytest.mark.parametrize(
    ("source", "cause"), [(" ", "is empty"), ("x" * (2**20 + 1), "the limit")], ids=["no", "long"]
)
def test_a_source_that_cannot_be_quoted_is_no_fault_of_the_guide(scripted, source, cause):
    """A batch ends at a `GuideError`, which it expects to meet every row."""
    quote = guided("json_schema", {"type": "string", "format": "quote"})
    with pytest.raises(RequestError, match=cause) as refusal:
        scripted('"x"').ask(messages=CHAT, quote_source=source, **quote)
    assert type(refusal.value) is RequestError


def test_a_source_too_long_for_the_masks_is_quoted_at_the_second_attempt(scripted, monkeypatch):
    monkeypatch.setattr("jackstay.guides.schema.quotes.QuoteSource.fits", lambda *_: False)
    server = scripted('["Ida went"]', '["Ida came"]')
    reply = server.ask(stream=True, messages=CHAT, **QUOTES)
    assert (reply.text, reply.last.num_attempts) == ('["Ida came"]', 2)
    assert [job.guide.allows('["Ida went"]') for job in server.jobs] == [True, False]
