"""TensorRT-LLM's decoding layers, with their surprises."""

import numpy as np

TOP_K_MAX = 1024


def pick_token(logits, request, tokens, random, normalizes):
    """The next token and its log-probability. `tokens` holds the prompt and the reply so far."""
    config = request.sampling_config
    logits = logits.copy()
    if (bias := request.embedding_bias) is not None:
        if bias.shape != logits.shape:
            raise RuntimeError("The embedding bias shape is not as expected")
        logits += bias.numpy()
    _penalize(logits, config, tokens)
    # Only `end_id` is held back: a stop word still ends a request before `min_tokens`.
    if len(tokens) - len(request.input_token_ids) < (config.min_tokens or 0):
        logits[request.end_id] = -np.inf
    for *start, last in request.bad_words or []:
        if not start or tokens[-len(start) :] == start:
            logits[last] = -np.inf
    if not np.isfinite(logits.max()):
        raise RuntimeError("CUDA error: device-side assert triggered: no token is left to sample")

    top_k, top_p = min(config.top_k or 0, TOP_K_MAX), config.top_p or 0
    if not (top_k or top_p) or config.temperature == 0:
        top_k = 1
    weights = np.exp((logits - logits.max()) / (config.temperature or 1))
    order = np.argsort(-weights, kind="stable")[: top_k or None]
    order = order[weights[order] >= (config.min_p or 0)]
    totals = np.cumsum(weights[order])
    token = int(order[np.searchsorted(totals, random.random() * (top_p or 1) * totals[-1])])
    return token, float(np.log(weights[token] / (totals[-1] if normalizes else weights.sum())))


def _penalize(logits, config, tokens):
    seen = np.unique(tokens)
    penalty = config.repetition_penalty or 1
    logits[seen] = np.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
    counted = np.array(tokens[config.prompt_ignore_length or 0 :], int)
    counts = np.bincount(counted, minlength=len(logits))
    logits -= (config.presence_penalty or 0) * (counts > 0)
    logits -= (config.frequency_penalty or 0) * counts
