"""Programs: functions that build a prompt step by step, generating values along the way."""

from jackstay.client.programs.expressions import assistant, gen, select, system, user
from jackstay.client.programs.program import Program, function
from jackstay.client.programs.state import State

__all__ = ["Program", "State", "assistant", "function", "gen", "select", "system", "user"]
