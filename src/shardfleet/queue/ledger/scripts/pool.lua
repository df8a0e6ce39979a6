-- Pools. A run is in one while it is open and has a ticket. The last two scripts are called with `pools` as the run.

--# set_ticket
if A.ticket then set_meta('ticket', A.ticket) else drop_meta('ticket') end
call('DEL', P .. 'hindered')
age_keys()
return 'null'

--# hinder
if A.kind then
  call('HSET', P .. 'hindered', A.host, cjson.encode({A.kind, A.text, now + A.life_ms}))
else
  call('HDEL', P .. 'hindered', A.host)
end
age_keys()
return 'null'

--# report_host
call('HSET', P .. 'hosts', A.host, cjson.encode({A.report, now + A.life_ms}))
call('PEXPIRE', P .. 'hosts', KEEP_MS)
return 'null'

--# pools
local hosts, tickets = {}, {}
for host, row in pairs(hash('hosts')) do
  local report, lapses = unpack(cjson.decode(row))
  if lapses > now then hosts[host] = report else call('HDEL', P .. 'hosts', host) end
end
for _, run in ipairs(call('ZRANGEBYSCORE', RUNS, 'inf', 'inf')) do
  tickets[run] = call('HGET', 'shardfleet:' .. run .. ':meta', 'ticket') or nil
end
return cjson.encode({hosts = hosts, tickets = tickets})
