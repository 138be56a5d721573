"""Traffic and faults on a real mesh, judged from the recorded history. See docs/guarantees.md."""
