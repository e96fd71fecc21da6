"""Gives the core a link, a clock and a disk. It imports no sibling."""
