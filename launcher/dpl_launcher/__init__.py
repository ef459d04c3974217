"""dpl-run: starts one process per rank and watches over them. Never imports torch."""
