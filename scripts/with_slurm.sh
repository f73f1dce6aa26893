#!/usr/bin/env bash
# Runs a command beside a one-node Slurm cluster that listens only on loopback, and then stops the cluster.
# It needs Debian's slurm-wlm and munge, and touches none of their files in /etc or /var.
#
#   scripts/with_slurm.sh python run.py -m seed=0,1 sampling=nucleus hydra/launcher=submitit_slurm
set -euo pipefail
PATH=$PATH:/usr/sbin

[[ $# -gt 0 ]] || { echo "Usage: $0 COMMAND..." >&2; exit 2; }
for program in munged slurmctld slurmd sbatch; do
    command -v $program >/dev/null || { echo "There is no $program: apt-get install slurm-wlm munge" >&2; exit 2; }
done

home=$(mktemp -d)
chmod 755 "$home"
mkdir "$home/state" "$home/spool"
export SLURM_CONF=$home/slurm.conf
daemons=()

stop() {
    if [[ ${#daemons[@]} -gt 0 ]]; then
        timeout 10 scancel --me --signal=KILL --full 2>/dev/null || true
        kill "${daemons[@]}" 2>/dev/null || true
        wait "${daemons[@]}" 2>/dev/null || true
    fi
    rm -rf "$home"
}
trap stop EXIT

read -r controller_port node_port < <(python3 -c '
import socket
sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
print(*(one.getsockname()[1] for one in sockets))')

cat > "$SLURM_CONF" <<CONF
ClusterName=harness
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=$controller_port
SlurmdPort=$node_port
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
AuthType=auth/munge
AuthInfo=socket=$home/munge.socket
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=$(nproc)
PartitionName=main Nodes=localhost Default=YES State=UP
CONF

(umask 077 && head -c 128 /dev/urandom > "$home/munge.key")
munged --foreground --force --key-file="$home/munge.key" --socket="$home/munge.socket" \
    --pid-file="$home/munged.pid" --seed-file="$home/munged.seed" &> "$home/munged.log" &
daemons+=($!)
for _ in {1..50}; do [[ -S $home/munge.socket ]] || sleep 0.1; done
slurmctld -D &> "$home/slurmctld.log" &
daemons+=($!)
slurmd -D -N localhost &> "$home/slurmd.log" &
daemons+=($!)

is_idle() { [[ $(timeout 5 sinfo --noheader --format=%T 2>/dev/null) == idle ]]; }
for _ in {1..30}; do is_idle && break; sleep 1; done
is_idle || { echo "The cluster did not start." >&2; tail "$home"/*.log >&2; exit 1; }

"$@"
