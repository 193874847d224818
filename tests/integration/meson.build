executable('warm', 'warm.c', link_args: '-Wl,--wrap=malloc', dependencies: tstage_static_dep)
