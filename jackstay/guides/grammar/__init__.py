"""Grammars as expressions: read from regexes and EBNF, written as Lark or EBNF."""
