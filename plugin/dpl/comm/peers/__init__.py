"""How ranks find each other, and reach each other outside collectives: by MPI or torch's store."""
