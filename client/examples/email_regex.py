"""Stream text that matches a regular expression."""

import jackstay

ADDRESS = jackstay.Guide.regex(r"[a-z]{1,12}\.[a-z]{1,12}@[a-z]{1,12}\.(com|org)")

with jackstay.Client() as client:
    for text in client.stream("Make up an email address for Ada Lovelace at Example.", ADDRESS):
        print(text, end="", flush=True)
print()
