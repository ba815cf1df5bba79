"""The workflow around `cmi`: stages on Ray, tracking, the registry and the command line."""
