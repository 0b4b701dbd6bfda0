"""The layers that keep a state. `gpu/journals.py` says how they take guesses back."""
