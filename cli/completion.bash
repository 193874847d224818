# Bash completion for tstage and tstaged. Verbs and options are read from --help.
# shellcheck shell=bash

# Offers each line of the input that starts with the word being completed. Names come from other
# processes, so they are quoted and never pass through compgen, which would expand them.
_tstage_offer() {
    local line
    while IFS= read -r line; do
        printf -v line %q "$line"
        [[ $line != "$current"* ]] || COMPREPLY+=("$line")
    done
}

_tstage_offer_words() {
    _tstage_offer < <(printf '%s\n' "$@")
}

_tstage_offer_compgen() {
    compopt -o filenames 2>/dev/null
    mapfile -t COMPREPLY < <(compgen "$1" -- "$current")
}

# _tstage_names LABEL PATTERN: the label's values in the lines of `tstage metrics` that match.
_tstage_names() {
    "$program" metrics --timeout 0 ${socket:+--socket "$socket"} "${@:3}" 2>/dev/null |
        sed -En "/$2/s/.*[{,]$1"'="(([^"\\]|\\.)*)".*/\1/p' | sed -E 's/\\(.)/\1/g'
}

_tstage_offer_containers() {
    _tstage_offer < <(_tstage_names container '^tstage_container_objects')
}

_tstage_offer_objects() {
    _tstage_offer < <(_tstage_names object "^tstage_object_waiters.*kind=\"${1:-[a-z]*}\"" \
        --container "${container:-${TSTAGE_CONTAINER:-user-$EUID}}")
}

_tstage_offer_value() {
    case $1 in
    --socket) _tstage_offer_compgen -f ;;
    --hugetlbfs) _tstage_offer_compgen -d ;;
    --group) _tstage_offer < <(compgen -g) ;;
    --owner) _tstage_offer < <(compgen -u) ;;
    --container) _tstage_offer_containers ;;
    *) _tstage_offer < <(sed -En "s/^ *$1[ =]([^ ]*\|[^ ]*).*/\1/p" <<<"$help" | tr '|' '\n') ;;
    esac
}

_tstage_offer_operand() {
    local kinds=(container map queue feed mutex variable cache snapshot)
    case $verb:${#operands[@]} in
    create:0) _tstage_offer_words "${kinds[@]}" ;;
    rm:0) _tstage_offer_words "${kinds[@]}" && _tstage_offer_objects ;;
    rm:1)
        if [[ ${operands[0]} == container ]]; then
            _tstage_offer_containers
        elif [[ " ${kinds[*]} " == *" ${operands[0]} "* ]]; then
            _tstage_offer_objects "${operands[0]}"
        fi
        ;;
    wait:0) _tstage_offer_objects ;;
    lock:0) _tstage_offer_objects mutex ;;
    lock:1 | run:0) _tstage_offer_words -- ;;
    esac
}

_tstage() {
    local program=${1/#\~\//$HOME/} current=${COMP_WORDS[COMP_CWORD]} first=1 verb='' help
    local i word pending='' socket='' container='' operands=()
    COMPREPLY=()
    if [[ $program != *tstaged ]]; then
        if ((COMP_CWORD == 1)); then
            _tstage_offer < <("$program" --help | sed -En 's/^  ([a-z]+) .*/\1/p')
            [[ $current != -* ]] || _tstage_offer_words --help --version
            return
        fi
        verb=${COMP_WORDS[1]} first=2
    fi
    help=$("$program" ${verb:+"$verb"} --help 2>/dev/null)

    for ((i = first; i < COMP_CWORD; i++)); do
        word=${COMP_WORDS[i]}
        if [[ -n $pending ]]; then
            [[ $word != = ]] || continue
            [[ $pending != --socket ]] || socket=${word/#\~\//$HOME/}
            [[ $pending != --container ]] || container=$word
            pending=
        elif [[ $word == -- && ($verb == run || $verb == lock) ]]; then
            if ((i + 1 == COMP_CWORD)); then
                _tstage_offer_compgen -c
            else
                _tstage_offer_compgen -f
            fi
            return
        elif [[ $word =~ ^--[a-z-]+$ ]]; then
            ! grep -qE "^ *${word}[ =][^ ]" <<<"$help" || pending=$word
        elif [[ $word != -* ]]; then
            operands+=("$word")
        fi
    done

    if [[ -n $pending ]]; then
        current=${current#=}
        _tstage_offer_value "$pending"
    elif [[ $current == -* ]]; then
        _tstage_offer < <(sed -En 's/^ +(--[a-z-]+).*/\1/p' <<<"$help")
    else
        _tstage_offer_operand
    fi
}

complete -F _tstage tstage tstaged
