"""The record of what a core was told and what it decided, from which it can be played again."""
