executable('queue', 'queue.c', dependencies: tstage_dep)
