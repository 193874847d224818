#include "task.h"

void task_end(struct tasks *tasks, struct task *task)
{
    TAILQ_REMOVE(tasks, task, link);
    task->end(task);
}

void tasks_cancel(struct tasks *tasks, const struct connection *connection)
{
    EACH_SAFELY (struct task, task, tasks)
        if (task->connection == connection)
            task_end(tasks, task);
}
