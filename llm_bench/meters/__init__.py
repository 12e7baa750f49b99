"""Energy and memory, sampled from outside the measured process."""
