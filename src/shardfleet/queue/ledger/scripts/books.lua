-- Making the ledger agree with the store, and reading it.

--# open
notice_amnesia()
if A.brand_new then drop_meta('grants_after') drop_meta('amnesia') end
set_meta('format', FORMAT)
drop_meta('step')
drop_meta('ticket')
if (meta.broker or 'RabbitMQ') ~= A.meta.broker then call('UNLINK', P .. 'queued') end -- those are in the other queue
for field, value in pairs(A.meta) do set_meta(field, value) end
drop_meta('dirty')
set_meta('reconciling', now) -- stays if the reconcile dies, so that another follows
keep_alive()
return cjson.encode({refunded = call('SMEMBERS', P .. 'refunded'), state = meta.state})

--# register
-- Lists shards as part of the run, and answers with a letter for each: see `Mark`.
local shards = A.shards
local known = call('HMGET', P .. 'shards', unpack(shards))
local fields = {}
for i, shard in ipairs(shards) do
  if tonumber(known[i]) ~= A.generations[i] then
    if known[i] then
      forget(shard)
      call('HDEL', P .. 'leases', shard)
    end
    fields[#fields + 1] = shard
    fields[#fields + 1] = A.generations[i]
  end
end
if #fields > 0 then call('HSET', P .. 'shards', unpack(fields)) end
local done = call('HMGET', P .. 'done', unpack(shards))
local failed = call('HMGET', P .. 'failed', unpack(shards))
local leases = call('HMGET', P .. 'leases', unpack(shards))
local queued = call('SMISMEMBER', P .. 'queued', unpack(shards))
local marks = {}
for i = 1, #shards do
  marks[i] = done[i] and (done[i] == '' and 'u' or 'd') or failed[i] and 'f'
    or queued[i] == 1 and 'q' or leases[i] and alive((owner(leases[i]))) and 'l' or '-'
end
return cjson.encode(table.concat(marks))

--# mark_queued
local done = call('HMGET', P .. 'done', unpack(A.shards))
local open = {}
for i, shard in ipairs(A.shards) do
  if not done[i] then open[#open + 1] = shard end
end
if #open > 0 then call('SADD', P .. 'queued', unpack(open)) end
return 'null'

--# mark_failed
if call('HEXISTS', P .. 'done', A.shard) == 0 then call('HSET', P .. 'failed', A.shard, A.failure) end
return 'null'

--# forget
for _, shard in ipairs(A.shards) do
  forget(shard)
  call('SREM', P .. 'refunded', shard)
end
return 'null'

--# set_state
set_state(A.state, A.reason)
return 'null'

--# close
-- The end of a reconcile. Without the lock, Redis was emptied meanwhile and the work must be done again.
if call('GET', P .. 'lock:reconcile') ~= A.token then return '"lost"' end
if call('HLEN', P .. 'shards') > A.total then -- some shards have left the run
  call('UNLINK', P .. 'shards', P .. 'done', P .. 'failed', P .. 'counts', P .. 'pace', P .. 'slowest')
  drop_meta('synced')
  return '"again"'
end
if A.counts then
  call('DEL', P .. 'counts')
  for name, amount in pairs(A.counts) do call('HSET', P .. 'counts', name, amount) end
end
if tonumber(meta.amnesia or 0) <= tonumber(meta.reconciling or 0) then drop_meta('amnesia') end
drop_meta('reconciling')
if not OPEN[A.state] then
  drop_meta('dirty')
  call('UNLINK', P .. 'queued', P .. 'leases', P .. 'waiting', P .. 'stragglers', P .. 'offers')
end
set_meta('total', A.total)
set_meta('held', A.held)
if A.is_open then set_meta('list_open', 1) else drop_meta('list_open') end
if A.allowed then set_meta('allowed', A.allowed) else drop_meta('allowed') end
if A.allowed_rows then set_meta('allowed_rows', A.allowed_rows) else drop_meta('allowed_rows') end
set_meta('synced', now)
set_meta('next_reconcile', now + A.rest_ms)
set_state(A.state, A.reason)
return '"closed"'

--# outlook
-- Whether a reconcile is called for: by a change, or because nobody holds or runs anything.
local settled = call('HLEN', P .. 'done') + call('HLEN', P .. 'failed') + tonumber(meta.held or 0)
local only_waits = meta.list_open and settled >= tonumber(meta.total)
local quiet = meta.state == 'running' and not only_waits
for _, consumer in ipairs(quiet and call('ZRANGEBYSCORE', P .. 'beats', meta.clock or 0, 'inf') or {}) do
  local record = cjson.decode(call('HGET', P .. 'consumers', consumer))
  if record.holding > 0 or record.shard then quiet = false break end
end
return cjson.encode({
  reconcile = reconcile_wanted(),
  quiet = quiet and now >= tonumber(meta.next_reconcile or 0),
  done = call('HLEN', P .. 'done'),
})

--# request_reconcile
if meta.state ~= 'complete' then set_meta('dirty', now) end
age_keys()
return 'null'

--# mark
-- It differs whenever the run's outputs or its state may have.
return cjson.encode(table.concat({meta.state or '', meta.synced or '', call('HLEN', P .. 'done')}, ' '))

--# followed
-- Notes how far a step has followed its source, if it is told. Outputs that change unseen are found in the end.
if A.mark then
  set_meta('followed', A.mark)
  set_meta('followed_at', now)
  set_meta('next_follow', now + A.rest_ms)
  age_keys()
end
return cjson.encode({
  mark = meta.followed or '',
  is_resting = now < tonumber(meta.next_follow or 0),
  is_old = OPEN[meta.state] and now - tonumber(meta.followed_at or 0) > 15000 or false,
})

--# lend
-- What a host has lent to the run, and what it could. It lapses unless it is repeated.
call('HSET', P .. 'lent', A.host, cjson.encode({A.seats, A.most, now + A.life_ms}))
age_keys()
return 'null'

--# arrive
drop_meta('left')
local attended = false
for _, at in ipairs(call('HVALS', P .. 'beat_times')) do attended = attended or now - at < 3000 end
if not attended then call('DEL', P .. 'events') end
return 'null'

--# leave
if meta.state then set_meta('left', now) end
age_keys(true)
return 'null'

--# note
event(A.kind, A.message, A.consumer)
if A.stat then stat(A.stat) end
age_keys()
return 'null'

--# report_fleet
set_meta('fleet', A.report)
age_keys()
return 'null'

--# claim_news
-- Only the first to ask hears that the run has ended, and only while that is news.
if not meta.state_at or OPEN[meta.state] or meta.told == meta.state_at or now - meta.state_at > 600000 then
  return 'false'
end
set_meta('told', meta.state_at)
return 'true'

--# timeline
local lanes, records = {}, hash('lanes')
local times = call('ZRANGE', P .. 'lane_times', 0, -1, 'WITHSCORES')
for i = 1, #times, 2 do
  if records[times[i]] then lanes[#lanes + 1] = {records[times[i]], times[i + 1]} end
end
return cjson.encode({lanes = lanes, slowest = call('ZREVRANGE', P .. 'slowest', 0, -1, 'WITHSCORES')})

--# status
-- Its cost depends on the number of consumers, never on the number of shards.
-- Looking does not advance the clock, so the time since anyone did is added here.
local clock = (tonumber(meta.clock) or 0) + now - (tonumber(meta.seen) or now)
local failures = call('HRANDFIELD', P .. 'failed', A.failures, 'WITHVALUES')
local records = {}
for i = 2, #failures, 2 do records[#records + 1] = failures[i] end
return cjson.encode({
  now = now, meta = meta, done = call('HLEN', P .. 'done'), failed = call('HLEN', P .. 'failed'),
  listed = call('HLEN', P .. 'shards'), leases = call('HVALS', P .. 'leases'),
  counts = hash('counts'), stats = hash('stats'), machines = hash('machines'), lent = hash('lent'),
  hindered = hash('hindered'),
  consumers = hash('consumers'), beat_times = hash('beat_times'), failures = records, stale = stale_at(clock),
  events = call('LRANGE', P .. 'events', -A.events, -1), samples = call('LRANGE', P .. 'samples', 0, -1),
  pace = call('LINDEX', P .. 'pace', 0) or nil,
})
