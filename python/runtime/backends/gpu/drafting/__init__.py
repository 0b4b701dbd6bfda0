"""What speculation needs of the device: taking guesses back, and the MTP head."""
