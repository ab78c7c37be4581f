"""Flow control: what holds operations back, and what lets them go on."""
