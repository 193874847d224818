/* Pages are where they were asked for, or there is an error. */
#include "guest.h"
#include "topology.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define NODES "/sys/devices/system/node"

CASE(guest_has_a_gap_a_node_without_memory_and_one_without_cpus)
{
    EXPECT(strcmp(read_file(NODES "/online"), "0-2,4\n") == 0);
    EXPECT(strcmp(read_file(NODES "/has_memory"), "0-1,4\n") == 0);
    EXPECT(strcmp(read_file(NODES "/has_cpu"), "0-2\n") == 0);
}

/* First touch would put every page on the broker's node. 34 MiB are filled in two steps. */
static void expect_every_node_served(const char *policy, const char *pages)
{
    run_on(CPUS_OF_NODE_0);
    OK(start_broker(policy));
    tstage_client *client = connect_on(NULL);
    expect_placed(client, 100, 1, pages);
    expect_placed(client, 33 * MIB, 1, pages);
    expect_placed(client, 5 * MIB, 4, pages);
    expect_placed(client, 5 * MIB, 0, pages);
    OK(tstage_check(client, TSTAGE_FOREVER));
}

CASE(hugetlb_pages_are_on_the_node_asked_for)
{
    reserve_huge_pages(0, 30);
    reserve_huge_pages(1, 20);
    reserve_huge_pages(4, 4);
    expect_every_node_served("huge", "hugetlb");
}

CASE(transparent_pages_are_on_the_node_asked_for)
{
    expect_every_node_served("auto", "transparent");
}

CASE(base_pages_are_on_the_node_asked_for)
{
    expect_every_node_served("normal", "normal");
}

CASE(unplaced_region_reports_the_node_that_it_landed_on)
{
    run_on(CPUS_OF_NODE_1);
    OK(start_broker("auto"));
    run_on(CPUS_OF_NODE_0);
    tstage_client *client = connect_on(NULL);
    tstage_tensor *tensor = alloc(client, 5 * MIB, NULL);
    EXPECT(node_of_pages(tensor) == 1 && number_in(newest(client, "regions"), "node") == 1);
    EXPECT(strcmp(tstage_tensor_device(tensor), "host") == 0);
}

CASE(region_on_several_nodes_reports_none)
{
    reserve_huge_pages(0, 3);
    reserve_huge_pages(1, 3);
    OK(start_broker("huge"));
    tstage_client *client = connect_on(NULL);
    EXPECT(node_of_pages(alloc(client, 9 * MIB, NULL)) == -1);
    EXPECT(number_in(newest(client, "regions"), "node") == -1);
}

CASE(recycled_buffer_never_serves_another_node)
{
    OK(start_broker("auto"));
    tstage_client *client = connect_on(NULL);
    for (int turn = 0; turn < 8; turn++) {
        tstage_tensor *tensor = alloc(client, turn < 4 ? 64 : MIB, turn % 2 ? "numa:1" : "numa:0");
        EXPECT(node_of_pages(tensor) == turn % 2);
        tstage_tensor_release(tensor);
    }
}

CASE(ordinary_arrays_and_variables_land_on_the_objects_node)
{
    run_on(CPUS_OF_NODE_0);
    OK(start_broker("auto"));
    run_on(CPUS_OF_NODE_1);
    tstage_client *client = connect_on(NULL);
    tstage_object *queue = open_queue(client, "numa:1", 0);
    struct tstage_object_opts opts = definition("numa:1", 0);
    const char array[64] = "from the stack";
    tstage_tensor *tensor = NULL;
    OK(tstage_tensor_wrap(client, opts.components, array, NULL, &tensor));
    OK(tstage_queue_put(queue, &tensor, 1, 0));
    OK(tstage_queue_get(queue, &tensor, 1, 0));
    EXPECT(node_of_pages(tensor) == 1 && memcmp(tstage_tensor_data(tensor), array, 64) == 0);

    OK(tstage_variable_open(client, "weights", &opts, &tensor));
    EXPECT(node_of_pages(tensor) == 1);
    OK(tstage_temporary_variable_create(client, "sum", &opts, &tensor));
    EXPECT(node_of_pages(tensor) == 1);
}

CASE(entries_land_on_their_caches_node_beside_another_cache)
{
    run_on(CPUS_OF_NODE_0);
    OK(start_broker("auto"));
    static char bytes[MIB];
    memset(bytes, 7, sizeof(bytes));
    struct tstage_spec spec = {TSTAGE_UINT8, 1, {-1}};
    for (int node = 0; node < 2; node++) {
        run_on(node ? CPUS_OF_NODE_1 : CPUS_OF_NODE_0);
        tstage_client *client = connect_on(NULL);
        const char *device = node ? "numa:1" : "numa:0";
        tstage_object *cache = NULL;
        OK(tstage_cache_open(
            client, device,
            &TSTAGE_OBJECT_OPTS(.components = &spec, .component_count = 1, .device = device),
            &cache));
        /* One entry is packed into a slab, and the other has a block of its own. */
        for (int64_t size = 64; size <= MIB; size *= MIB / 64) {
            tstage_tensor *tensor = NULL;
            bool found = false;
            OK(tstage_tensor_wrap(client, &(struct tstage_spec){TSTAGE_UINT8, 1, {size}}, bytes,
                                  NULL, &tensor));
            OK(tstage_cache_put(cache, &size, sizeof(size), &tensor, 1, 0, NULL));
            OK(tstage_cache_get(cache, &size, sizeof(size), &tensor, 1, &found));
            EXPECT(found && memcmp(tstage_tensor_data(tensor), bytes, (size_t)size) == 0);
            EXPECT(strcmp(tstage_tensor_device(tensor), device) == 0);
            EXPECT(node_of_pages(tensor) == node);
        }
        if (node == 1)
            REFUSED(tstage_cache_open(client, "numa:0", NULL, &cache), TSTAGE_COLOCATION_ERROR,
                    "numa:0");
        OK(tstage_check(client, TSTAGE_FOREVER));
    }
}

CASE(container_placed_as_a_whole_holds_its_pages_and_clients)
{
    run_on(CPUS_OF_NODE_0);
    OK(start_broker("auto"));
    OK(tstage_container_create(NULL, "placed", &TSTAGE_CONTAINER_OPTS(.device = "numa:1")));
    setenv("TSTAGE_CONTAINER", "placed", 1);
    tstage_client *client = NULL;
    REFUSED(tstage_connect(NULL, &client), TSTAGE_COLOCATION_ERROR, "numa:1", "taskset");

    run_on(ALL_CPUS);
    REFUSED(tstage_connect(&TSTAGE_CONNECT_OPTS(.device = "numa:0"), &client),
            TSTAGE_COLOCATION_ERROR, "'placed' is on numa:1", "asked for numa:0");
    EXPECT(allowed_cpus() == ALL_CPUS);
    client = connect_on(NULL);
    EXPECT(allowed_cpus() == CPUS_OF_NODE_1);
    OK(put_one(client, open_queue(client, NULL, 0)));
    tstage_tensor *tensor = alloc(client, 5 * MIB, NULL);
    EXPECT(node_of_pages(tensor) == 1);
    REFUSED(try_alloc(client, 64, "numa:0", &tensor), TSTAGE_COLOCATION_ERROR, "numa:1", "numa:0");

    json_t *regions = status_list(client, "regions");
    EXPECT(json_array_size(regions) == 2);
    for (size_t i = 0; i < json_array_size(regions); i++)
        EXPECT(number_in(json_array_get(regions, i), "node") == 1);
}

CASE(placement_and_its_rule_outlive_the_broker)
{
    EXPECT(mkdir("/tmp/store", 0700) == 0);
    OK(start_broker_with("--hugetlbfs", "/tmp/store"));
    tstage_client *client = connect_on("numa:1");
    OK(put_one(client, open_queue(client, NULL, 0)));
    stop_broker();

    run_on(CPUS_OF_NODE_0);
    OK(start_broker_with("--hugetlbfs", "/tmp/store"));
    client = connect_on(NULL);
    tstage_object *queue = NULL;
    tstage_tensor *tensor = NULL;
    EXPECT(number_in(newest(client, "regions"), "node") == 1);
    REFUSED(tstage_queue_open(client, "work", NULL, &queue), TSTAGE_COLOCATION_ERROR, "numa:1");
    run_on(CPUS_OF_NODE_1);
    OK(tstage_queue_open(client, "work", NULL, &queue));
    OK(tstage_queue_get(queue, &tensor, 1, 0));
    EXPECT(node_of_pages(tensor) == 1);
    expect_placed(client, 5 * MIB, 1, "transparent");
}

CASE(absent_node_and_node_without_memory_are_refused_with_those_that_have_some)
{
    OK(start_broker("auto"));
    tstage_client *client = connect_on(NULL);
    tstage_tensor *tensor = NULL;
    REFUSED(try_alloc(client, 64, "numa:3", &tensor), TSTAGE_INVALID_ARGUMENT, "no such node",
            "0, 1, 4");
    REFUSED(try_alloc(client, 64, "numa:2", &tensor), TSTAGE_INVALID_ARGUMENT,
            "node 2 has no memory", "0, 1, 4");
}

CASE(broker_and_client_run_on_a_node_without_memory)
{
    run_on(CPUS_OF_NODE_2);
    OK(start_broker("auto"));
    tstage_client *client = connect_on(NULL);
    OK(put_one(client, open_queue(client, NULL, 0)));
    tstage_tensor *tensor = alloc(client, 5 * MIB, NULL);
    EXPECT(number_in(newest(client, "regions"), "node") == node_of_pages(tensor));
    expect_placed(client, 5 * MIB, 1, "transparent");
}

CASE(node_without_cpus_serves_threads_anywhere)
{
    OK(start_broker("auto"));
    tstage_client *client = connect_on("numa:4");
    EXPECT(allowed_cpus() == ALL_CPUS);
    tstage_object *queue = open_queue(client, NULL, 0);
    run_on(CPUS_OF_NODE_0);
    OK(put_one(client, queue));
    run_on(CPUS_OF_NODE_1);
    tstage_tensor *tensor = NULL;
    OK(tstage_queue_get(queue, &tensor, 1, 0));
    EXPECT(node_of_pages(tensor) == 4);
}

CASE(node_short_of_hugetlb_pages_falls_back_on_that_same_node)
{
    reserve_huge_pages(0, 20);
    reserve_huge_pages(1, 4);
    run_on(CPUS_OF_NODE_0);
    OK(start_broker("auto"));
    tstage_client *client = connect_on(NULL);
    expect_placed(client, 9 * MIB, 1, "transparent");
    EXPECT(strstr(broker_log(), "echo 5 | sudo tee " NODES "/node1/"));
    expect_placed(client, 7 * MIB, 1, "hugetlb");
}

CASE(node_short_of_hugetlb_pages_is_an_error_with_the_command_under_pages_huge)
{
    reserve_huge_pages(0, 20);
    reserve_huge_pages(1, 2);
    run_on(CPUS_OF_NODE_0);
    OK(start_broker("huge"));
    tstage_client *client = connect_on(NULL);
    tstage_tensor *tensor = NULL;
    REFUSED(try_alloc(client, 9 * MIB, "numa:1", &tensor), TSTAGE_RESOURCE_EXHAUSTED,
            "needs 5 hugetlb pages of 2 MiB and 2 are free",
            "`echo 5 | sudo tee " NODES "/node1/hugepages/hugepages-2048kB/nr_hugepages`");
    reserve_huge_pages(1, 5);
    expect_placed(client, 9 * MIB, 1, "hugetlb");
}

CASE(pci_device_on_node_1_resolves_to_node_1)
{
    EXPECT(strcmp(read_file("/sys/bus/pci/devices/0000:a1:00.0/device"), "0x0005\n") == 0);
    EXPECT(topology_node_of_pci("0000:a1:00.0") == 1);
    EXPECT(topology_node_of_pci("00000000:A1:00.0") == 1);
    EXPECT(topology_node_of_gpu("0000:A1:00.0", 0) == 1);
}

CASE(pci_device_without_a_node_is_not_taken_to_be_on_node_0)
{
    EXPECT(strcmp(read_file("/sys/bus/pci/devices/0000:00:00.0/numa_node"), "-1\n") == 0);
    EXPECT(topology_node_of_gpu("0000:00:00.0", -1) == DEVICE_NO_NODE);
    EXPECT(topology_node_of_gpu("0000:00:00.0", 1) == 1);
    EXPECT(topology_node_of_pci("0000:ee:00.0") == DEVICE_NO_NODE);
}
