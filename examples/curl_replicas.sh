#!/bin/sh
# Eight replicas that are not Python share one coordinator. Needs funnel-bo[serve], curl and awk.
#
#     sh examples/curl_replicas.sh FOLDER
#
# Each replica asks where to go, "lands" there with a toy energy, and tells. Replace `energy` with your own search.
set -eu
folder=${1:?give a folder for the coordinator}

${FUNNEL_BO:-funnel-bo} serve "$folder" &
server=$!
trap 'kill $server 2>/dev/null; wait $server 2>/dev/null || true' EXIT

# call METHOD PATH [BODY]. The token goes in on standard input, because every user can read a command's arguments.
call() {
    url=$(sed 's/.*"url": "\([^"]*\)".*/\1/' "$folder/server.json")
    sed 's/.*"token": "\([^"]*\)".*/Authorization: Bearer \1/' "$folder/server.json" |
        curl --silent --show-error --fail-with-body --noproxy '*' --max-time 60 --header @- \
            --request "$1" "$url$2" ${3:+--data "$3"}
}

energy() { # of a descriptor such as [6, 3, 11]
    echo "$1" | tr -d '[],' | awk '{ print -397 + (($1 - 12) ^ 2 + ($2 - 3) ^ 2) / 20 }'
}

replica() {
    for _ in 1 2 3 4 5; do
        answer=$(call POST /ask '{"table": "mixtures"}')
        id=$(echo "$answer" | sed 's/.*"id": \([0-9]*\).*/\1/')
        descriptor=$(echo "$answer" | sed 's/.*"descriptor": \(\[[^]]*\]\).*/\1/')
        call POST /tell "{\"ticket\": $id, \"descriptor\": $descriptor, \"energy\": $(energy "$descriptor")}" >/dev/null
    done
}

tries=0
until call GET /status >/dev/null 2>&1; do
    kill -0 $server
    [ $((tries += 1)) -lt 600 ]
    sleep 0.5
done

# The 231 ways to share 20 atoms among three kinds of site, sent once.
rows=$(awk 'BEGIN { for (a = 0; a <= 20; a++) for (b = 0; a + b <= 20; b++)
    printf "%s[\"%d-%d\", [%d, %d, %d]]", (a + b ? "," : ""), a, b, a, b, 20 - a - b }')
call PUT /tables/mixtures "{\"candidates\": [$rows]}" >/dev/null

replicas=
for _ in 1 2 3 4 5 6 7 8; do
    replica &
    replicas="$replicas $!"
done
for each in $replicas; do wait "$each"; done

call GET /status
echo
