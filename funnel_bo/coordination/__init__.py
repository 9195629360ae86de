"""Ask and tell, for many replicas."""
