"""The labelling rules, grouped into passes. `memprof.inference.passes` puts the passes in order."""
