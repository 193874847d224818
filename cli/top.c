#include "report.h"
#include "text.h"

#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>
#include <termios.h>
#include <unistd.h>

#define SHORTEST_INTERVAL_NS (50 * NS_PER_MS)
#define PATIENCE_NS NS_PER_S /* keys are not read meanwhile */

/* Alternate screen, no cursor, no wrapping; and back. */
#define ENTER_SCREEN "\033[?1049h\033[?25l\033[?7l"
#define LEAVE_SCREEN "\033[?7h\033[?25h\033[?1049l"
#define HOME "\033[H"
#define CLEAR_LINE "\033[2K"
#define REVERSE "\033[7m"
#define PLAIN "\033[m"

struct top {
    struct tstage_connect_opts opts;
    int64_t interval_ns;
    struct survey now, before;
    int status;     /* of the latest reading; `now` is empty after a failure */
    int first_line; /* how far the page is scrolled */
    int rows;       /* of the screen, without the footer */
    struct termios saved_modes;
};

static void refresh(struct top *top)
{
    survey_free(&top->before);
    top->before = top->now;
    top->status = survey_take(&top->opts, &top->now);
}

static void enter_screen(struct top *top)
{
    tcgetattr(STDIN_FILENO, &top->saved_modes);
    struct termios modes = top->saved_modes;
    modes.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
    modes.c_cc[VMIN] = 1;
    tcsetattr(STDIN_FILENO, TCSANOW, &modes);
    fputs(ENTER_SCREEN, stdout);
}

static void leave_screen(const struct top *top)
{
    fputs(LEAVE_SCREEN, stdout);
    fflush(stdout);
    tcsetattr(STDIN_FILENO, TCSANOW, &top->saved_modes);
}

/* The caller frees the page. */
static char *compose(const struct top *top, int columns, int *lines)
{
    char *page;
    size_t length;
    FILE *out = allocated(open_memstream(&page, &length));
    if (top->status == TSTAGE_OK)
        report_print(out, columns, &top->now, &top->before);
    else
        text_line(out, columns, "%s", tstage_last_error());
    fclose(out);

    *lines = 0;
    for (size_t i = 0; i < length; i++)
        *lines += page[i] == '\n';
    return page;
}

static void draw(struct top *top)
{
    struct winsize screen = {0};
    ioctl(STDOUT_FILENO, TIOCGWINSZ, &screen);
    int columns = screen.ws_col ? screen.ws_col : 80;
    top->rows = (screen.ws_row ? screen.ws_row : 24) - 1;

    int lines;
    char *page = compose(top, columns, &lines);
    if (top->first_line > lines - top->rows)
        top->first_line = lines - top->rows;
    if (top->first_line < 0)
        top->first_line = 0;

    fputs(HOME, stdout);
    char *rest = page;
    for (int row = -top->first_line; row < top->rows; row++) {
        const char *line = strsep(&rest, "\n");
        if (row >= 0)
            printf(CLEAR_LINE "%s\n", line ? line : "");
    }
    fputs(CLEAR_LINE REVERSE " q quit ", stdout);
    if (lines > top->rows)
        printf(" arrows, space and b scroll  lines %d-%d of %d ", top->first_line + 1,
               top->first_line + top->rows, lines);
    fputs(PLAIN, stdout);
    fflush(stdout);
    free(page);
}

/* False to quit. Arrow and page keys are known by the one telling byte of their sequence. */
static bool obey_keys(struct top *top)
{
    char keys[64];
    ssize_t count = read(STDIN_FILENO, keys, sizeof(keys));
    for (ssize_t i = 0; i < count; i++) {
        if (keys[i] == 'q')
            return false;
        if (keys[i] == 'j' || keys[i] == 'B')
            top->first_line++;
        else if (keys[i] == 'k' || keys[i] == 'A')
            top->first_line--;
        else if (keys[i] == ' ' || keys[i] == '6')
            top->first_line += top->rows;
        else if (keys[i] == 'b' || keys[i] == '5')
            top->first_line -= top->rows;
    }
    return count > 0;
}

static bool obey_signal(struct top *top, int signals)
{
    struct signalfd_siginfo info;
    if (read(signals, &info, sizeof(info)) != sizeof(info))
        return false;
    if (info.ssi_signo == SIGTSTP) {
        leave_screen(top);
        raise(SIGSTOP);
        enter_screen(top);
    }
    return info.ssi_signo == SIGTSTP || info.ssi_signo == SIGWINCH;
}

/* Keeps the screen drawn for one interval. False to quit. */
static bool show_frame(struct top *top, int signals)
{
    struct pollfd events[] = {{.fd = STDIN_FILENO, .events = POLLIN},
                              {.fd = signals, .events = POLLIN}};
    int64_t deadline = now_ns() + top->interval_ns;
    for (;;) {
        draw(top);
        struct timespec left = timespec_of(deadline - now_ns());
        if (ppoll(events, COUNT_OF(events), &left, NULL) <= 0)
            return true;
        if (events[0].revents ? !obey_keys(top) : !obey_signal(top, signals))
            return false;
    }
}

/* A broker that goes away is waited for, since it may be restarting. */
static int show_live(struct top *top)
{
    static const int handled[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGWINCH};
    sigset_t set;
    sigemptyset(&set);
    for (size_t i = 0; i < COUNT_OF(handled); i++)
        sigaddset(&set, handled[i]);
    sigprocmask(SIG_BLOCK, &set, NULL);
    int signals = signalfd(-1, &set, SFD_CLOEXEC);
    if (signals < 0) {
        complain("cannot watch for signals: %m");
        return EXIT_FAILURE;
    }

    setvbuf(stdout, NULL, _IOFBF, 0); /* a frame written at once does not flicker */
    top->opts.timeout_ns = PATIENCE_NS;
    enter_screen(top);
    while (show_frame(top, signals))
        refresh(top);
    leave_screen(top);
    close(signals);
    return EXIT_SUCCESS;
}

/* A count of 0 is no limit. */
static int show_in_sequence(struct top *top, uint64_t count)
{
    for (uint64_t shown = 0; count == 0 || shown < count; shown++) {
        sleep_ns(top->interval_ns);
        refresh(top);
        if (top->status != TSTAGE_OK)
            break;
        report_print(stdout, TEXT_UNLIMITED, &top->now, &top->before);
        if (putchar('\n') == EOF || fflush(stdout) != 0)
            break;
    }
    return conclude(top->status);
}

static int top_main(const struct arguments *args)
{
    uint64_t count = option_number(args, OPT_COUNT);
    struct top top = {
        .opts = connect_options(args),
        .interval_ns = option_duration_ns(args, OPT_INTERVAL, NS_PER_S),
    };
    if (top.interval_ns < SHORTEST_INTERVAL_NS)
        usage_error(args->verb, "--interval is at least 0.05 seconds");

    refresh(&top);
    if (top.status != TSTAGE_OK)
        return conclude(top.status);
    bool live = !args->option[OPT_COUNT] && isatty(STDIN_FILENO) && isatty(STDOUT_FILENO);
    int code = live ? show_live(&top) : show_in_sequence(&top, count);
    survey_free(&top.now);
    survey_free(&top.before);
    return code;
}

const struct verb top_verb = {
    .name = "top",
    .synopsis = "",
    .summary = "Show the status live",
    .details = "q quits; the arrows, space and b scroll. With --count, or away from a terminal,\n"
               "pages are printed one after another.\n",
    .options =
        (const struct option_use[]){
            {OPT_INTERVAL, "time between readings (default: 1)"},
            {OPT_COUNT, "print this many pages; 0 is no limit"},
            USE_ONE_CONTAINER,
            USE_SOCKET,
            USE_PATIENCE,
            {0},
        },
    .main = top_main,
};
