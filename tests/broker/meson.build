executable('crowd', 'crowd.c', dependencies: tstage_dep)

# A sanitizer has a malloc of its own.
if get_option('b_sanitize') == 'none'
  faults = shared_library('faults', 'faults.c', dependencies: cc.find_library('dl'))
  executable('unlucky_client', 'unlucky_client.c', link_with: faults, dependencies: tstage_dep)
endif
