/* Exhausted nodes, cpusets, memory policies, cgroup limits and seccomp. */
#include "guest.h"

#include <errno.h>
#include <linux/seccomp.h>
#include <numaif.h>
#include <pthread.h>
#include <string.h>
#include <sys/syscall.h>

/* Returns how much could be had, with the refusal as the last error. */
static int64_t exhaust(tstage_client *client, const char *device)
{
    int64_t total = 0;
    tstage_tensor *tensor = NULL;
    for (int64_t bytes = 15 * MIB; bytes > 0; bytes -= 7 * MIB) {
        int status;
        while ((status = try_alloc(client, bytes, device, &tensor)) == TSTAGE_OK)
            total += bytes;
        EXPECT(status == TSTAGE_RESOURCE_EXHAUSTED);
    }
    return total;
}

CASE(exhausted_node_is_an_error_and_the_others_still_serve)
{
    OK(start_broker("auto"));
    tstage_client *client = connect_on("numa:1");
    EXPECT(exhaust(client, NULL) > 80 * MIB);
    EXPECT(strstr(tstage_last_error(), "on numa:1") && strstr(tstage_last_error(), "to spare"));
    json_t *regions = status_list(client, "regions");
    for (size_t i = 1; i < json_array_size(regions); i++)
        EXPECT(number_in(json_array_get(regions, i), "node") == 1);
    expect_placed(client, 15 * MIB, 0, "transparent");
}

CASE(brokers_cpuset_refuses_other_nodes_until_it_is_widened)
{
    enter_cgroup("cpuset.mems", "0");
    OK(start_broker("auto"));
    leave_cgroup();
    tstage_client *client = connect_on(NULL);
    tstage_tensor *tensor = NULL;
    expect_placed(client, MIB, 0, "transparent");
    REFUSED(try_alloc(client, MIB, "numa:1", &tensor), TSTAGE_COLOCATION_ERROR, "node 1",
            "cpuset.mems");
    write_file(CGROUP "/cpuset.mems", "0-1");
    expect_placed(client, MIB, 1, "transparent");
}

CASE(clients_cpuset_bounds_its_binding_but_not_its_pages)
{
    OK(start_broker("auto"));
    enter_cgroup("cpuset.cpus", "1");
    write_file(CGROUP "/cpuset.mems", "0");
    tstage_client *client = NULL;
    REFUSED(tstage_connect(&TSTAGE_CONNECT_OPTS(.device = "numa:1"), &client),
            TSTAGE_COLOCATION_ERROR, "node 1", "cpuset");
    client = connect_on("numa:0");
    EXPECT(allowed_cpus() == CPU_1);
    expect_placed(client, MIB, 1, "transparent");
}

CASE(exhausting_the_nodes_of_the_brokers_cpuset_is_an_error)
{
    enter_cgroup("cpuset.mems", "4");
    OK(start_broker("auto"));
    leave_cgroup();
    EXPECT(exhaust(connect_on(NULL), NULL) > 40 * MIB);
    EXPECT(strstr(tstage_last_error(), "nodes that the broker may use"));
}

CASE(hugetlb_pages_outside_the_brokers_cpuset_are_not_taken)
{
    reserve_huge_pages(1, 10);
    enter_cgroup("cpuset.mems", "0");
    OK(start_broker("auto"));
    leave_cgroup();
    EXPECT(node_of_pages(alloc(connect_on(NULL), 5 * MIB, NULL)) == 0);
    EXPECT(strstr(broker_log(), "cpuset"));
}

CASE(inherited_membind_bounds_unplaced_memory_alone)
{
    unsigned long node_4 = 1 << 4;
    EXPECT(set_mempolicy(MPOL_BIND, &node_4, 8) == 0);
    OK(start_broker("auto"));
    EXPECT(set_mempolicy(MPOL_DEFAULT, NULL, 0) == 0);
    tstage_client *client = connect_on(NULL);
    EXPECT(exhaust(client, NULL) > 40 * MIB);
    EXPECT(strstr(tstage_last_error(), "nodes that the broker may use"));
    expect_placed(client, 5 * MIB, 1, "transparent");
}

static void expect_memory_limit_kept(const char *setting)
{
    enter_cgroup(setting, "48M");
    OK(start_broker("auto"));
    leave_cgroup();
    int64_t total = exhaust(connect_on(NULL), NULL);
    EXPECT(total > 32 * MIB && total < 48 * MIB && strstr(tstage_last_error(), "memory cgroup"));
}

CASE(cgroup_memory_max_is_an_error_and_not_a_kill)
{
    expect_memory_limit_kept("memory.max");
}

CASE(cgroup_memory_high_is_an_error_and_not_a_stall)
{
    expect_memory_limit_kept("memory.high");
}

CASE(hugetlb_limit_of_0_falls_back_with_a_notice)
{
    reserve_huge_pages(1, 10);
    enter_cgroup("hugetlb.2MB.max", "0");
    OK(start_broker("auto"));
    expect_placed(connect_on(NULL), 5 * MIB, 1, "transparent");
    EXPECT(strstr(broker_log(), "hugetlb limit of its cgroup"));
    EXPECT(strchr(broker_log(), '\n') == strrchr(broker_log(), '\n'));
}

CASE(hugetlb_limit_of_0_is_refused_at_start_under_pages_huge)
{
    reserve_huge_pages(1, 10);
    enter_cgroup("hugetlb.2MB.max", "0");
    REFUSED(start_broker("huge"), TSTAGE_UNAVAILABLE, "hugetlb limit of its cgroup");
}

CASE(hugetlb_limit_reached_later_is_an_error_under_pages_huge)
{
    reserve_huge_pages(1, 20);
    enter_cgroup("hugetlb.2MB.max", "10M");
    OK(start_broker("huge"));
    tstage_client *client = connect_on(NULL);
    tstage_tensor *tensor = NULL;
    REFUSED(try_alloc(client, 9 * MIB, "numa:1", &tensor), TSTAGE_RESOURCE_EXHAUSTED,
            "hugetlb limit of its cgroup");
    expect_placed(client, 7 * MIB, 1, "hugetlb");
}

CASE(client_with_a_hugetlb_limit_of_0_uses_the_brokers_pages)
{
    reserve_huge_pages(1, 10);
    OK(start_broker("huge"));
    enter_cgroup("hugetlb.2MB.max", "0");
    write_file(CGROUP "/hugetlb.2MB.rsvd.max", "0");
    tstage_client *client = connect_on(NULL);
    expect_placed(client, 5 * MIB, 1, "hugetlb");
    memset(tstage_tensor_data(alloc(client, 5 * MIB, NULL)), 1, 5 * MIB);
}

static void *start_and_connect_under_seccomp(void *pages)
{
    static const int denied[] = {SYS_mbind, SYS_set_mempolicy, SYS_get_mempolicy, SYS_move_pages};
    filter_system_calls(denied, 4, SECCOMP_RET_ERRNO | EPERM, SECCOMP_RET_ALLOW);
    EXPECT(mbind(NULL, 0, MPOL_DEFAULT, NULL, 0, 0) < 0 && errno == EPERM);
    run_on(CPUS_OF_NODE_0);
    OK(start_broker(pages));
    return connect_on("numa:0");
}

/* Docker's default profile, on node 0. Another thread takes it on, so that this one can check. */
static tstage_client *under_seccomp(const char *pages)
{
    pthread_t thread;
    void *client = NULL;
    EXPECT(pthread_create(&thread, NULL, start_and_connect_under_seccomp, (void *)pages) == 0);
    pthread_join(thread, &client);
    return client;
}

CASE(without_mbind_transparent_pages_are_placed_by_first_touch)
{
    tstage_client *client = under_seccomp("auto");
    expect_placed(client, 33 * MIB, 1, "transparent");
    EXPECT(node_of_pages(alloc(client, 5 * MIB, "host")) == 0);
    EXPECT(number_in(newest(client, "regions"), "node") == 0);
}

CASE(without_mbind_base_pages_are_placed_by_first_touch)
{
    expect_placed(under_seccomp("normal"), 5 * MIB, 1, "normal");
}

CASE(without_mbind_remote_hugetlb_pages_are_turned_down)
{
    reserve_huge_pages(0, 20);
    reserve_huge_pages(1, 4);
    reserve_huge_pages(4, 4);
    tstage_client *client = under_seccomp("auto");
    tstage_tensor *tensor = NULL;
    REFUSED(try_alloc(client, MIB, "numa:4", &tensor), TSTAGE_RESOURCE_EXHAUSTED, "did not land");
    expect_placed(client, 9 * MIB, 1, "transparent");
    expect_placed(client, 7 * MIB, 1, "hugetlb");
}

CASE(without_mbind_a_node_that_first_touch_cannot_reach_is_an_error)
{
    tstage_tensor *tensor = NULL;
    REFUSED(try_alloc(under_seccomp("auto"), MIB, "numa:4", &tensor), TSTAGE_RESOURCE_EXHAUSTED,
            "did not land on node 4", "CAP_SYS_NICE");
}
