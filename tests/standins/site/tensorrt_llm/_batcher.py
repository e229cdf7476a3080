"""The executor loop. As in TensorRT-LLM, an exception in a step fails every active request."""

import inspect
import itertools
import threading
import time
from collections import defaultdict, deque

import numpy as np
import standin_machine as machine
import torch
from transformers import DynamicCache

from ._beams import search_beams
from ._sampler import pick_token
from .bindings.executor import FinishReason, Response, Result

TOKENS_PER_BLOCK = 32


class Sequence:
    def __init__(self, request_id, request, respond):
        self.id, self.request, self.respond = request_id, request, respond
        self.tokens = list(request.input_token_ids)
        self.num_prompt_tokens = len(self.tokens)
        echoes = not (request.streaming or request.output_config.exclude_input_from_output)
        self.num_sent = 0 if echoes else len(self.tokens)
        self.random = np.random.default_rng(request.sampling_config.seed or 0)
        self.num_cached_tokens = 0
        self.logprobs, self.logits = [], []
        self.cache = self.masks = self.slot = self.context_logits = None
        self.is_cancelled = False


class Batcher:
    def __init__(
        self,
        network,
        grammars,
        *,
        max_batch_size,
        max_seq_len,
        max_prompt_len,
        kv_cache,
        is_pytorch,
        num_stages=1,
        max_beam_width=1,
        normalizes_logprobs=False,
    ):
        torch.set_num_threads(1)
        self.network, self.grammars = network, grammars
        self.max_batch_size, self.max_seq_len = max_batch_size, max_seq_len
        self.max_prompt_len, self.kv_cache = max_prompt_len, kv_cache
        self.max_beam_width, self.normalizes_logprobs = max_beam_width, normalizes_logprobs
        self.slots = itertools.cycle(range(max_batch_size * num_stages))
        self.is_pytorch = is_pytorch
        is_renamed = "cache" in inspect.signature(network.forward).parameters
        self.cache_keyword = "cache" if is_renamed else "past_key_values"
        self.ids = itertools.count(1)
        self.waiting, self.active, self.by_id = deque(), [], {}
        self.prompts_by_salt = defaultdict(set)
        self.has_work, self.stopping = threading.Event(), threading.Event()
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def enqueue(self, request, respond):
        sequence = Sequence(next(self.ids), request, respond)
        guide = request.guided_decoding_params
        machine.record(
            "request",
            id=sequence.id,
            prompt=request.input_token_ids,
            guide_type=guide and guide.guide_type.name,
            guide=guide and guide.guide,
            streaming=request.streaming,
        )
        self.by_id[sequence.id] = sequence
        self.waiting.append(sequence)
        self.has_work.set()
        return sequence.id

    def cancel(self, request_id):
        if sequence := self.by_id.get(request_id):
            sequence.is_cancelled = True

    def is_running(self):
        return self.thread.is_alive()

    def shutdown(self):
        self.stopping.set()
        self.has_work.set()
        self.thread.join()

    @torch.inference_mode()
    def _run(self):
        while not self.stopping.is_set():
            self.has_work.clear()
            if not (self.waiting or self.active):
                self.has_work.wait(0.5)
                continue
            fault = machine.read_fault()
            time.sleep(0.05 if fault in ("hang", "slow") else 0)
            if fault == "hang":
                continue
            while self.waiting and len(self.active) < self.max_batch_size:
                self._admit(self.waiting.popleft())
            try:
                if fault == "error":
                    raise RuntimeError("CUDA error: an illegal memory access was encountered")
                for sequence in list(self.active):
                    self._step(sequence)
            except Exception as error:
                machine.record("batch_failure", error=error)
                for sequence in list(self.active):
                    self._fail(sequence, f"Encountered an error in forwardAsync function: {error}")

    def _admit(self, sequence):
        self.active.append(sequence)
        sequence.slot = next(self.slots)
        if sequence.request.sampling_config.beam_width > self.max_beam_width:
            self._fail(sequence, "Requested beam width is larger than configured max beam width")
        elif sequence.num_prompt_tokens > self.max_prompt_len:
            self._fail(sequence, "Prompt length exceeds maximum input length")
        elif sequence.request.guided_decoding_params and not self.grammars:
            self._fail(
                sequence,
                "Request is specified with GuidedDecodingParams, but GuidedDecoder is not setup.",
            )
        elif self.kv_cache.enable_block_reuse:
            known = self.prompts_by_salt[sequence.request.cache_salt_id]
            prompt = tuple(sequence.tokens)
            length = max((_count_shared(prompt[:-1], p) for p in known), default=0)
            if not self.kv_cache.enable_partial_reuse:
                length -= length % TOKENS_PER_BLOCK
            sequence.num_cached_tokens = length
            known.add(prompt)

    def _step(self, sequence):
        if sequence.is_cancelled:
            self._respond(sequence, FinishReason.CANCELLED)
            return
        request, tokens = sequence.request, sequence.tokens
        if request.sampling_config.beam_width > 1:
            self._search_beams(sequence)
            return
        try:
            allowed = self._advance_guide(sequence)
        except Exception as error:
            if not self.is_pytorch:
                raise
            self._fail(sequence, f"Guided decoding error: {error}")
            return
        new = tokens if sequence.cache is None else tokens[-1:]
        sequence.cache = DynamicCache() if sequence.cache is None else sequence.cache
        output = self.network(torch.tensor([new]), **{self.cache_keyword: sequence.cache})
        logits = np.where(allowed, output.logits[0, -1].double().numpy(), -np.inf)
        token, logprob = pick_token(
            logits, request, tokens, sequence.random, self.normalizes_logprobs
        )
        if sequence.context_logits is None:  # What came from the cache has none.
            sequence.context_logits = output.logits[0, sequence.num_cached_tokens :]

        # `end_id` is left out of the output and of its log-probabilities; stop words stay in.
        if token != request.end_id:
            tokens.append(token)
            sequence.logprobs.append(logprob)
            sequence.logits.append(logits)
        num_new = len(tokens) - sequence.num_prompt_tokens
        if token == request.end_id:
            self._respond(sequence, FinishReason.END_ID)
        elif any(tokens[-len(word) :] == word for word in request.stop_words or []):
            self._respond(sequence, FinishReason.STOP_WORDS)
        elif num_new >= request.max_tokens or len(tokens) >= self.max_seq_len:
            self._respond(sequence, FinishReason.LENGTH)
        elif request.streaming:
            self._respond(sequence, FinishReason.NOT_FINISHED)

    def _search_beams(self, sequence):
        request, windows = sequence.request, self.kv_cache.max_attention_window
        if windows and len(sequence.tokens) + request.max_tokens > min(windows):
            raise RuntimeError("[kv cache manager] detachBlock does not support beamWidth > 1 now.")
        result = search_beams(self.network, request)
        self._remove(sequence, "BEAMS")
        sequence.respond(Response(sequence.id, result))

    def _advance_guide(self, sequence):
        if not sequence.request.guided_decoding_params:
            return True
        if sequence.slot >= self.max_batch_size:  # Matchers are kept for one stage's slots.
            raise IndexError("list index out of range")
        if sequence.masks is None:
            sequence.masks = self.grammars.start(sequence.request.guided_decoding_params)
            return next(sequence.masks)
        return sequence.masks.send(sequence.tokens[-1])

    def _respond(self, sequence, reason):
        is_final = reason is not FinishReason.NOT_FINISHED
        new, sequence.num_sent = sequence.tokens[sequence.num_sent :], len(sequence.tokens)
        if is_final:
            self._remove(sequence, reason.name)
        result = Result([new], [reason], is_final, _sequence=sequence)
        if sequence.request.output_config.return_log_probs:  # Of the whole reply, every time.
            result.log_probs = [list(sequence.logprobs)]
            result.cum_log_probs = [sum(sequence.logprobs)]
        sequence.respond(Response(sequence.id, result))

    def _fail(self, sequence, message):
        self._remove(sequence, "ERROR")
        sequence.respond(Response(sequence.id, None, message))

    def _remove(self, sequence, reason):
        self.active.remove(sequence)
        del self.by_id[sequence.id]
        reply = sequence.tokens[sequence.num_prompt_tokens :]
        cached = sequence.num_cached_tokens
        machine.record("finish", id=sequence.id, reason=reason, reply=reply, cached=cached)


def _count_shared(first, second):
    return sum(1 for _ in itertools.takewhile(bool, map(int.__eq__, first, second)))
