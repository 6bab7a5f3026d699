"""Frozen records of what each command found. Every output is a view of one."""
