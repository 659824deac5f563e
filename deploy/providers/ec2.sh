#!/bin/bash
# A provider whose nodes are EC2 instances: `ec2.sh create|delete|list|price`. It needs the AWS CLI.
# Anything after `create` is passed to `aws ec2 run-instances`, such as
#   --launch-template LaunchTemplateName=gpu-node
# `price TYPE ZONE` prints the present spot price of an instance type in an availability zone.
set -euo pipefail
export AWS_PAGER=

# Prints the field $1 of each instance of this cluster that is in one of the states $2. Any further arguments are extra
# filters.
instances() {
    aws ec2 describe-instances --output text --query "Reservations[].Instances[].$1" --filters \
        "Name=tag:sunward-fleet,Values=$SUNWARD_FLEET" "Name=tag:sunward-cluster,Values=$SUNWARD_CLUSTER" \
        "Name=instance-state-name,Values=$2" "${@:3}"
}
alive=pending,running,stopping,stopped

case $1 in
create)
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    {
        echo '#!/bin/sh'
        echo 'set -e'
        # The metadata service serves this script, which contains the node's login. Routing rules let only root and
        # EC2 Instance Connect reach the service, and networkd is configured not to remove those rules.
        cat <<'END'
mkdir -p /etc/systemd/networkd.conf.d
printf '[Network]\nManageForeignRoutingPolicyRules=no\n' >/etc/systemd/networkd.conf.d/sunward.conf
systemctl try-restart systemd-networkd 2>/dev/null || true
ip rule add to 169.254.169.254 uidrange 1-4294967294 prohibit
if uid=$(id -u ec2-instance-connect 2>/dev/null); then ip rule add to 169.254.169.254 uidrange $uid-$uid lookup main; fi
END
        echo "${SETUP:-}"
        cat
    } >"$work/script"
    tags="{Key=Name,Value=$SUNWARD_NODE},{Key=sunward-node,Value=$SUNWARD_NODE}"
    tags+=",{Key=sunward-fleet,Value=$SUNWARD_FLEET},{Key=sunward-cluster,Value=$SUNWARD_CLUSTER}"
    # The client token keeps a repeated call from creating a second instance. The hop limit of 1 keeps
    # containers from reaching the metadata service.
    token=$(echo "$SUNWARD_FLEET $SUNWARD_NODE" | sha256sum | cut -c 1-64)
    options=(--count 1 --client-token "$token" --user-data "file://$work/script")
    options+=(--metadata-options "HttpTokens=required,HttpPutResponseHopLimit=1")
    options+=(--tag-specifications "ResourceType=instance,Tags=[$tags]")
    [ "$SUNWARD_PURCHASE" != spot ] || options+=(--instance-market-options MarketType=spot)
    options+=(--output text --query 'Instances[0].InstanceId')
    # The exit codes tell Sunward that the zone is sold out (75), or that a quota is used up (77).
    if ! error=$(aws ec2 run-instances "${options[@]}" "${@:2}" 2>&1 >"$work/id"); then
        echo "$error" >&2
        case $error in
        *'(InsufficientInstanceCapacity)'* | *'(InsufficientHostCapacity)'* | *'(InsufficientCapacity)'* | \
            *'(UnfulfillableCapacity)'* | *'(ReservationCapacityExceeded)'* | *'(SpotMaxPriceTooLow)'*) exit 75 ;;
        *'(VcpuLimitExceeded)'* | *'(InstanceLimitExceeded)'* | *'(MaxSpotInstanceCountExceeded)'*) exit 77 ;;
        *) exit 1 ;;
        esac
    fi
    # Wait until EC2 lists the new instance, because Sunward treats an unlisted node as gone.
    id=$(cat "$work/id")
    until [ -n "$(instances InstanceId $alive "Name=instance-id,Values=$id")" ]; do
        # An instance can also end at once, as over a KMS key or a volume limit.
        reason=$(aws ec2 describe-instances --output text --query 'Reservations[].Instances[].[StateReason.Message]' \
            --filters "Name=instance-id,Values=$id" Name=instance-state-name,Values=shutting-down,terminated)
        [ -z "$reason" ] || { echo "$id was terminated as it started: $reason" >&2; exit 1; }
        sleep 2
    done
    ;;
delete)
    ids=$(instances InstanceId $alive "Name=tag:sunward-node,Values=$SUNWARD_NODE")
    # shellcheck disable=SC2086
    [ -z "$ids" ] || aws ec2 terminate-instances --instance-ids $ids >/dev/null
    ;;
list)
    # An instance that is shutting down may still be uploading its jobs' saves.
    instances "Tags[] | [?Key=='sunward-node'].Value" $alive,shutting-down
    ;;
price)
    # A start time of now gives the one price that is in force.
    aws ec2 describe-spot-price-history --instance-types "${2:?give the instance type}" \
        --availability-zone "${3:?give the availability zone}" --product-descriptions Linux/UNIX \
        --start-time "$(date -u +%FT%TZ)" --no-paginate --output text --query 'SpotPriceHistory[0].SpotPrice'
    ;;
*)
    echo "usage: ec2.sh create|delete|list|price" >&2
    exit 2
    ;;
esac
