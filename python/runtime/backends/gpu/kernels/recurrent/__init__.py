"""The layers that keep a state. `drafting/journals.py` says how they take guesses back."""
