cunit_dep = dependency('cunit')
unit_harness = static_library('unit_harness', 'harness.c', dependencies: [shm_dep, cunit_dep])

unit_tests = {
  'alloc': [],
  'client': [tstage_dep],
  'harness': [],
  'slices': [],
  'tables': [dpdk_ring_dep, cc.find_library('rte_ring')],
  'text': [],
  'txn': [],
}
foreach name, extra_deps : unit_tests
  test(
    name,
    executable(
      'test_' + name,
      'test_@0@.c'.format(name),
      link_with: unit_harness,
      dependencies: [shm_dep, cunit_dep] + extra_deps,
    ),
    env: {'TSTAGED': tstaged.full_path()},
    depends: tstaged,
    protocol: 'tap',
    timeout: 300,
  )
endforeach
