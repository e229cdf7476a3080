"""An engine's beam search, with its defaults, which are not those of transformers."""

import torch

from .bindings.executor import FinishReason, Result


def search_beams(network, request):
    config, prompt = request.sampling_config, request.input_token_ids
    ends = [request.end_id, *(token for (token,) in request.stop_words or [])]
    ends = [token for token in ends if token is not None]
    found = network.generate(
        torch.tensor([prompt]),
        num_beams=config.beam_width,
        num_return_sequences=config.beam_width,
        max_new_tokens=request.max_tokens,
        length_penalty=config.length_penalty or 0.0,
        early_stopping=config.early_stopping != 0,
        eos_token_id=ends or None,
        pad_token_id=request.end_id,
    )
    # The finish reasons are those of the beams that were still running.
    result = Result([], [FinishReason.LENGTH] * config.beam_width, True, [], [])
    for beam in found.tolist():
        reply = beam[len(prompt) :]
        reply = reply[: next((at for at, id_ in enumerate(reply, 1) if id_ in ends), None)]
        rows = network(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        logprobs = rows.log_softmax(-1)[range(len(reply)), reply].tolist()
        length = len(reply) - (reply[-1] == request.end_id)
        result.output_token_ids.append(reply[:length])
        result.log_probs.append(logprobs[:length])
        result.cum_log_probs.append(sum(logprobs))
    return result
