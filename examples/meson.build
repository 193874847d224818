executable('cache', 'cache.c', dependencies: tstage_dep)
executable('epoll', 'epoll.c', dependencies: tstage_dep)
executable('feed', 'feed.c', dependencies: tstage_dep)
executable('queue', 'queue.c', dependencies: tstage_dep)

# A cross build has only DPDK's headers.
if not meson.is_cross_build()
  executable('dpdk_ingest', 'dpdk_ingest.c', dependencies: [tstage_dep, dpdk.as_system()])
endif
