# The claim files here are data for other tests, and are not to be run.
collect_ignore = ["format_1", "format_2", "format_3"]
