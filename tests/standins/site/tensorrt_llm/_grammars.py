"""Guides, compiled as TensorRT-LLM compiles them: from its own tokenizer info, with defaults."""

import llguidance
import numpy as np
import xgrammar


class Grammars:
    def __init__(self, backend, *, encoded_vocab, tokenizer_str, stop_token_ids, vocab_size):
        self.backend, self.vocab_size = backend, vocab_size
        if backend == "xgrammar":
            metadata = xgrammar.TokenizerInfo._detect_metadata_from_hf(tokenizer_str)
            info = xgrammar.TokenizerInfo(
                encoded_vocab, vocab_size=vocab_size, stop_token_ids=stop_token_ids, **metadata
            )
            self.compiler = xgrammar.GrammarCompiler(info, max_threads=1)
        elif backend == "llguidance":
            (end,) = stop_token_ids
            self.tokenizer = llguidance.LLTokenizer(tokenizer_str, vocab_size, eos_token=end)
        else:
            raise ValueError(f"Invalid guided decoding backend: {backend}")

    def start(self, params):
        """Yield which tokens may come next, and be sent the one that did."""
        kind, guide = params.guide_type.name, params.guide
        follow = self._follow_xgrammar if self.backend == "xgrammar" else self._follow_llguidance
        return follow(kind, guide)

    def _follow_xgrammar(self, kind, guide):
        compile_guide = {
            "JSON": lambda _: self.compiler.compile_builtin_json_grammar(),
            "JSON_SCHEMA": self.compiler.compile_json_schema,
            "REGEX": self.compiler.compile_regex,
            "EBNF_GRAMMAR": self.compiler.compile_grammar,
        }[kind]
        matcher = xgrammar.GrammarMatcher(compile_guide(guide))
        bitmask = xgrammar.allocate_token_bitmask(1, self.vocab_size)
        while True:
            if matcher.is_terminated():
                raise RuntimeError(
                    "GrammarMatcher has terminated after accepting the stop token, but is trying "
                    "to find the next token mask"
                )
            matcher.fill_next_token_bitmask(bitmask)
            matcher.accept_token((yield self._unpack(bitmask.numpy().tobytes())))

    def _follow_llguidance(self, kind, guide):
        convert = {
            "JSON": lambda _: llguidance.LLMatcher.grammar_from_json_schema('{"type": "object"}'),
            "JSON_SCHEMA": llguidance.LLMatcher.grammar_from_json_schema,
            "REGEX": llguidance.LLMatcher.grammar_from_regex,
            "EBNF_GRAMMAR": llguidance.LLMatcher.grammar_from_lark,
        }[kind]
        matcher = llguidance.LLMatcher(self.tokenizer, convert(guide))
        while True:
            bitmask = matcher.compute_bitmask()
            if matcher.is_error():
                raise ValueError(f"LLGuidance matcher error: {matcher.get_error()}")
            matcher.consume_token((yield self._unpack(bitmask)))

    def _unpack(self, bitmask):
        bits = np.unpackbits(np.frombuffer(bitmask, np.uint8), bitorder="little")
        return bits[: self.vocab_size].astype(bool)
