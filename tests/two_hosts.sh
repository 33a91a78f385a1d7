#!/usr/bin/env bash
# Trains digits on two hosts, which are network namespaces joined by a virtual cable, and compares
# the result with two local workers. Needs root and iproute2.
set -euo pipefail
bin=$1
work=$(mktemp -d)
first=eh-$$-1 second=eh-$$-2
trap 'ip netns del $first; ip netns del $second; rm -rf "$work"' EXIT

ip netns add $first
ip netns add $second
ip link add cable netns $first type veth peer name cable netns $second
for number in 1 2; do
  ip -n eh-$$-$number address add 192.0.2.$number/24 dev cable
  ip -n eh-$$-$number link set cable up
  ip -n eh-$$-$number link set lo up
done

# Stands in for ssh alone: the same command line, in the second namespace and a bare environment.
cat >"$work/ssh" <<SSH
#!/bin/sh
while [ "\$1" = -o ]; do shift 2; done
[ "\$1" = 192.0.2.2 ] || exit 255
shift
exec env -i PATH="\$PATH" HOME="\$HOME" ip netns exec $second sh -c "\$*"
SSH
chmod +x "$work/ssh"

train=("$bin/estimator-harness" train digits --set=max_steps=500)
export TF_NUM_INTRAOP_THREADS=1  # A lone worker on a host would take all its cores.
PATH="$work:$PATH" ip netns exec $first "${train[@]}" --run_dir="$work/hosts" \
  --set=hosts=192.0.2.1:1,192.0.2.2:1
"${train[@]}" --run_dir="$work/local" --set=workers=2 >/dev/null
cmp "$work"/{hosts,local}/checkpoints/500/model.ckpt.data-00000-of-00001
sent=$(ip netns exec $second cat /sys/class/net/cable/statistics/tx_bytes)
echo "The second host sent $((sent / 1000000)) MB, and the weights equal those of two local workers."
