executable('crowd', 'crowd.c', dependencies: tstage_dep)
