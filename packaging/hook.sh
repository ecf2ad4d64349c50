#!/bin/sh
# What the debs and the rpms do to a machine. The argument is one of the cases at the end.
# Only on an access point does it reconfigure HTCondor, since that would also apply whatever else has been edited.
set -u
umask 022
command=/usr/bin/condor_gpu_monitor
home=/usr/lib/condor-gpu-monitor
usual=/etc/condor/config.d

knob() {
    condor_config_val "$@" 2>/dev/null
}

# HTCondor's last folder that is this machine's own. One elsewhere may be shared with nodes that lack us.
listed=$(knob LOCAL_CONFIG_DIR | tr ', ' '\n' | grep '^/etc/' | tail -n 1)
folder=${listed:-$usual}
main=$folder/99-gpu-monitor.conf
keep_file=$folder/99-gpu-monitor-keep-store.conf

# An admin may have removed the drop-in, or pointed it to another install.
is_configured() {
    grep -Eqsx 'STARTD\.GPU_MONITOR = (/usr)?/bin/condor_gpu_monitor' "$main"
}

configure() {
    "$command" configure --config-dir "$folder" || {
        echo "Warning: HTCondor is not set up for the GPU monitor. Run: condor_gpu_monitor configure" >&2
        return 1
    }
}

systemd() {
    [ ! -d /run/systemd/system ] || systemctl "$@"
}

units() {
    for unit in /usr/lib/systemd/system/condor_gpu_monitor*.service; do basename "$unit"; done
}

# Each of these would be used in place of the package's own.
name_earlier_install() {
    for file in /usr/local/bin/condor_gpu_monitor $(units | sed 's|^|/etc/systemd/system/|'); do
        if [ -f "$file" ] && [ "$(realpath "$file")" != "$command" ]; then
            echo "Warning: $file hides the package's own. If it is from an install with pip, delete it." >&2
        fi
    done
}

# This keeps the history's settings and the site's own lines. Leases and the archive need the program.
remove_drop_ins() {
    "$command" configure --config-dir "$folder" --remove --without leases --without archive ||
        echo "Warning: our drop-ins are still in $folder. Delete them, but for the settings of history." >&2
}

# Without the monitor's drop-in there may still be optional ones, here or in any file that HTCondor reads.
renew() {
    if is_configured; then configure; else "$command" configure --config-dir "$folder" --renew; fi
}

keep_store() {
    [ -d "$folder" ] && command -v condor_config_val > /dev/null || return 0
    # Where the configuration can't be read, there may be a store.
    if spool=$(knob -subsystem STARTD SPOOL) && ! ls -d "$spool"/gpu_monitor* > /dev/null 2>&1; then
        return
    fi
    cat > "$keep_file" << 'END'
# Left by the package condor-gpu-monitor. Delete this file, and condor_preen will delete the monitor's store.
VALID_SPOOL_FILES = $(VALID_SPOOL_FILES) gpu_monitor*
END
    echo "Wrote $keep_file, which keeps the store from condor_preen"
}

has_daemon() {
    knob -subsystem MASTER DAEMON_LIST | grep -qiw "$1"
}

# Only root can write bytecode here, and without it the monitor takes more memory.
compile() {
    for python in /usr/bin/python3.9 /usr/bin/python3.[1-9][0-9]; do
        [ ! -x "$python" ] || "$python" -I -m compileall -qq "$home" "$home-reports/any" \
            "$home-reports/abi3" "$home-reports/${python##*/}" > /dev/null
    done
}

# It would keep the package manager from deleting folders.
delete_bytecode() {
    find "$@" -name __pycache__ -prune -exec rm -r {} + 2> /dev/null
    find "$@" -type d -empty -delete 2> /dev/null
}

# A schedd's history rotates away by the hour, so this can't wait for the admin's next reconfig.
reconfigure_access_point() {
    has_daemon SCHEDD || return 0
    # From 4.20 on, rpm may keep its scripts off the network.
    if { timeout 30 condor_reconfig || pkill -HUP -x -P 1 -U root condor_master; } > /dev/null 2>&1; then
        echo "Reconfigured HTCondor, so that is in force."
    fi
}

case $1 in
    install)
        compile
        configure
        if [ -z "$listed" ] && knob CONDOR_VERSION > /dev/null; then
            echo "Warning: LOCAL_CONFIG_DIR lacks $usual, so HTCondor won't read that file." \
                "Add the folder, or run: condor_gpu_monitor configure" >&2
        fi
        name_earlier_install
        if command -v systemd-sysusers > /dev/null; then
            systemd-sysusers /usr/lib/sysusers.d/condor-gpu-monitor.conf
        fi
        systemd daemon-reload
        ;;
    upgrade)
        delete_bytecode "$home"
        compile
        renew
        systemd daemon-reload
        for unit in $(units); do systemd try-restart "$unit"; done
        ;;
    renew)
        compile
        renew
        ;;
    remove)
        for unit in $(units); do
            systemd stop "$unit"
            ! command -v systemctl > /dev/null || systemctl --quiet disable "$unit"
        done
        ! is_configured || remove_drop_ins
        [ -e "$keep_file" ] || keep_store
        delete_bytecode "$home"
        ;;
    name-missing-reports)
        if has_daemon SCHEDD && [ ! -d "$home-reports" ]; then
            echo "This is an access point. Its reports, leases and mail need the package condor-gpu-monitor-reports."
        fi
        ;;
    install-reports)
        compile
        # A machine with no role yet may become an access point.
        if has_daemon SCHEDD || ! has_daemon STARTD; then
            "$command" configure --config-dir "$folder" --only history --only archive && reconfigure_access_point
        fi
        ;;
    upgrade-reports)
        delete_bytecode "$home-reports"
        compile
        ;;
    remove-reports)
        # The history's settings stay, and so does the archive's folder.
        "$command" configure --config-dir "$folder" --without archive && reconfigure_access_point
        delete_bytecode "$home-reports" "$home/condor_gpu_monitor/pool" "$home/condor_gpu_monitor/cli"
        ;;
    delete-bytecode)
        delete_bytecode "$home" "$home-reports"
        ;;
esac
# A fault has been named above, and must not leave the package manager stuck.
exit 0
