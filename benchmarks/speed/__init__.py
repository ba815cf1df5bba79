"""Each stage beside what a competent user would write or install. `python -m benchmarks.speed --help`"""
