"""Let the model reason in free text, then hold it to a number."""

import jackstay
from jackstay import assistant, gen, user


@jackstay.function
def solve(s: jackstay.State, question: str) -> None:
    s += user(f"{question} Think it through first.")
    s += assistant(
        gen("reasoning", max_tokens=48, stop="\n\n")
        + "\n\nSo the answer is "
        + gen("answer", regex=r"\d{1,6}\.?")
    )


state = solve.run("A shelf holds 3 boxes of 4 jars. How many jars is that?")
print(f"reasoning: {state['reasoning']}")
print(f"answer: {state['answer']}")
