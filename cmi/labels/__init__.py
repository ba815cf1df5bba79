"""The tools that build a data set: weak labels, votes, ranks and the split by difficulty."""
