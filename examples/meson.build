executable('epoll', 'epoll.c', dependencies: tstage_dep)
executable('queue', 'queue.c', dependencies: tstage_dep)
