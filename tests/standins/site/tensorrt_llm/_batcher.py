"""The executor loop. As in TensorRT-LLM, an exception in a step fails every active request."""

import inspect
import itertools
import threading
import time
from collections import deque

import numpy as np
import standin_machine as machine
import torch
from transformers import DynamicCache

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
        self.cache = self.masks = None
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
        reuses_blocks,
        is_pytorch,
    ):
        torch.set_num_threads(1)
        self.network, self.grammars = network, grammars
        self.max_batch_size, self.max_seq_len = max_batch_size, max_seq_len
        self.max_prompt_len, self.reuses_blocks = max_prompt_len, reuses_blocks
        self.is_pytorch = is_pytorch
        is_renamed = "cache" in inspect.signature(network.forward).parameters
        self.cache_keyword = "cache" if is_renamed else "past_key_values"
        self.ids = itertools.count(1)
        self.waiting, self.active, self.by_id = deque(), [], {}
        self.known_prefixes = set()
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
        if sequence.num_prompt_tokens > self.max_prompt_len:
            self._fail(sequence, "Prompt length exceeds maximum input length")
        elif sequence.request.guided_decoding_params and not self.grammars:
            self._fail(
                sequence,
                "Request is specified with GuidedDecodingParams, but GuidedDecoder is not setup.",
            )
        elif self.reuses_blocks:
            ends = range(TOKENS_PER_BLOCK, sequence.num_prompt_tokens, TOKENS_PER_BLOCK)
            prefixes = {tuple(sequence.tokens[:end]) for end in ends}
            sequence.num_cached_tokens = max(map(len, prefixes & self.known_prefixes), default=0)
            self.known_prefixes |= prefixes

    def _step(self, sequence):
        if sequence.is_cancelled:
            self._respond(sequence, FinishReason.CANCELLED)
            return
        request, tokens = sequence.request, sequence.tokens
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
        token = pick_token(logits, request, tokens, sequence.random)

        # An engine leaves `end_id` out of its output; stop words stay in.
        if token != request.end_id or self.is_pytorch:
            tokens.append(token)
        num_new = len(tokens) - sequence.num_prompt_tokens
        if token == request.end_id:
            self._respond(sequence, FinishReason.END_ID)
        elif any(tokens[-len(word) :] == word for word in request.stop_words or []):
            self._respond(sequence, FinishReason.STOP_WORDS)
        elif num_new >= request.max_tokens or len(tokens) >= self.max_seq_len:
            self._respond(sequence, FinishReason.LENGTH)
        elif request.streaming:
            self._respond(sequence, FinishReason.NOT_FINISHED)

    def _advance_guide(self, sequence):
        if not sequence.request.guided_decoding_params:
            return True
        if sequence.masks is None:
            sequence.masks = self.grammars.start(sequence.request.guided_decoding_params)
            return next(sequence.masks)
        return sequence.masks.send(sequence.tokens[-1])

    def _respond(self, sequence, reason):
        is_final = reason is not FinishReason.NOT_FINISHED
        new, sequence.num_sent = sequence.tokens[sequence.num_sent :], len(sequence.tokens)
        if is_final:
            self._remove(sequence, reason.name)
        result = Result([new], [reason], is_final, sequence.num_cached_tokens)
        sequence.respond(Response(sequence.id, result))

    def _fail(self, sequence, message):
        self._remove(sequence, "ERROR")
        sequence.respond(Response(sequence.id, None, message))

    def _remove(self, sequence, reason):
        self.active.remove(sequence)
        del self.by_id[sequence.id]
        reply = sequence.tokens[sequence.num_prompt_tokens :]
        machine.record("finish", id=sequence.id, reason=reason, reply=reply)
