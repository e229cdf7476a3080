"""Tiny checkpoints with random weights, and the tokenizer quirks of real model families."""

import json

CORPUS = [
    'The answer is {"name": "Ada", "age": 36, "tags": ["red", "green"], "ok": true, "x": null}.',
    "What is the year after 2024? Answer: 2025. The quick brown fox jumps over the lazy dog.",
    "Hello there, how are you today? It is a fine day, and the weather is very hot or still cold.",
    "user assistant system positive negative neutral false café naïve 天気",
]
SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,
}
LLAMA_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
QWEN_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def make_tiny_llama(folder, model_type="llama", **config):
    """Like TinyLlama: pieces marked with "▁", byte fallback, and a start token on every text."""
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
    from tokenizers.trainers import BpeTrainer

    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(CORPUS, BpeTrainer(vocab_size=189, show_progress=False))
    learned = json.loads(trained.to_str())["model"]
    specials = ["<unk>", "<s>", "</s>"]
    pieces = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    merges = [tuple(merge) for merge in learned["merges"]]

    backend = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    backend.add_special_tokens(specials)
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(left=1),
        ]
    )
    _save_tokenizer(
        folder, backend, LLAMA_TEMPLATE, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )
    defaults = {"vocab_size": len(vocab), "bos_token_id": 1, "eos_token_id": 2}
    _save_model(folder, model_type, defaults | config)
    return folder


def make_tiny_qwen(folder, model_type="qwen2", **config):
    """Like Qwen: byte-level pieces, more logits than tokens, and two end tokens."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from tokenizers.trainers import BpeTrainer

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(CORPUS, trainer)
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    _save_tokenizer(
        folder, backend, QWEN_TEMPLATE, eos_token="<|im_end|>", pad_token="<|endoftext|>"
    )
    end_ids = [backend.token_to_id(token) for token in ("<|im_end|>", "<|endoftext|>")]
    defaults = {"vocab_size": 512, "bos_token_id": None, "eos_token_id": end_ids[0]}
    _save_model(folder, model_type, defaults | config)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": end_ids}))
    return folder


def make_adapter(base_dir, folder, new_tokens=(), **config):
    """A LoRA adapter with random weights, large enough to change the replies."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_pretrained(base_dir, dtype=torch.float32)
    if new_tokens:
        tokenizer = AutoTokenizer.from_pretrained(base_dir)
        tokenizer.add_tokens(list(new_tokens))
        tokenizer.save_pretrained(folder)
        model.resize_token_embeddings(len(tokenizer))
    defaults = {"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    adapted = get_peft_model(model, LoraConfig(**defaults | config))
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return folder


def _save_tokenizer(folder, backend, chat_template, **special_tokens):
    folder.mkdir(parents=True, exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": chat_template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | special_tokens))


def _save_model(folder, model_type, config):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SHAPE | config))
    with torch.no_grad():
        # Norm gains start at 1 and biases at 0, which would hide a runtime that skips them.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
