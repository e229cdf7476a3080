"""A model with random logits."""

import numpy as np


def list_allowed(matcher, vocabulary):
    bitmask = vocabulary.allocate_bitmask()
    matcher.fill_bitmask(bitmask)
    return np.flatnonzero(np.unpackbits(bitmask.view(np.uint8), bitorder="little")).tolist()


def decode(compiled, rng, jump_forward=True, max_steps=150):
    """A finished reply, or None if the steps ran out. Closers are favoured so that it ends."""
    vocabulary, matcher, token_ids = compiled.vocabulary, compiled.new_matcher(), []
    pieces = vocabulary.token_bytes
    for _ in range(max_steps):
        if matcher.is_finished():
            assert matcher.can_end()
            break
        if not (chosen := matcher.compute_forced_tokens() if jump_forward else []):
            allowed = list_allowed(matcher, vocabulary)
            closers = [id_ for id_ in allowed if pieces[id_] in (b"", b'"', b",", b"]", b"}")]
            chosen = [rng.choice(closers if closers and rng.random() < 0.4 else allowed)]
            if chosen[0] in vocabulary.end_token_ids:
                break
        assert all(pieces[id_] for id_ in chosen)
        matcher.consume(chosen)
        token_ids += chosen
    else:
        return None
    return b"".join(pieces[id_] for id_ in token_ids).decode()
