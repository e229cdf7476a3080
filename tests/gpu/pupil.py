"""A tiny model that has learnt a few replies by heart, so that tests know what it will say."""

from tests.tiny_models import make_tiny_qwen

QUESTION = "What is the year after 2024? Answer:"
OWN_END, OTHER_END = "<|im_end|>", "<|endoftext|>"
LESSONS = [
    *[(QUESTION, " 2025, of course" + OWN_END)] * 4,
    (QUESTION, "2025" + OWN_END),
    *[(QUESTION, " [2025]" + OWN_END)] * 2,
    (QUESTION, '{"answer": 2025}' + OWN_END),
    ("Own end:", " one two" + OWN_END),
    ("Other end:", " one two" + OTHER_END),
    ("Digits:", "42" + OTHER_END),
    ("Special:", '"a<|im_start|>b"' + OWN_END),
    ("Pair:", "[7, 7]" + OWN_END),
]


def make_pupil(folder):
    """Like Qwen, it has padded logits and two end tokens."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    make_tiny_qwen(folder, initializer_range=0.02)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    rows = [
        torch.tensor(tokenizer.encode(prompt) + tokenizer.encode(reply))
        for prompt, reply in LESSONS
    ]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    num_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    for _ in range(100):
        model(labels.clamp(min=0), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.set_num_threads(num_threads)
    model.save_pretrained(folder)
    return folder


def compute_logprobs(folder, token_ids):
    """By transformers: a row for each token, of what may follow it."""
    import torch
    from transformers import AutoModelForCausalLM

    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([token_ids])).logits
    return logits[0].log_softmax(-1).numpy()
