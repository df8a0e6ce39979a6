-- Runs before every script. ARGV[1] is the run id and ARGV[2] is JSON; scripts answer in JSON.
-- A call that timed out may still have run, and is made again. No shard's state suffers from that, though an event
-- or a statistic may be counted twice.
local P = 'shardfleet:' .. ARGV[1] .. ':'
local A = cjson.decode(ARGV[2])
local call = redis.call
local time = call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local KEEP_MS = 7 * 86400 * 1000
local OPEN = {running = true, paused = true, partial = true}

local function whole(number) return string.format('%.0f', number) end

local function hash(key)
  local flat, fields = call('HGETALL', P .. key), {}
  for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
  return fields
end

local meta = hash('meta')
if tonumber(meta.format or FORMAT) > FORMAT then return redis.error_reply('NEWER_FORMAT ' .. meta.format) end

local function set_meta(field, value)
  meta[field] = type(value) == 'number' and whole(value) or value
  call('HSET', P .. 'meta', field, meta[field])
end

local function drop_meta(field)
  meta[field] = nil
  call('HDEL', P .. 'meta', field)
end

local function stat(name, amount) call('HINCRBYFLOAT', P .. 'stats', name, amount or 1) end

local function event(kind, message, consumer)
  call('RPUSH', P .. 'events', cjson.encode({at = now / 1000, kind = kind, message = message, consumer = consumer}))
  call('LTRIM', P .. 'events', -200, -1)
end

-- Heartbeats are judged on a clock that runs only while someone reaches the ledger. An outage or a pause of
-- Redis therefore costs each consumer at most half of its allowance, however long it lasts.
local function advance_clock()
  local allowance = tonumber(meta.stale_ms) or 30000
  local gap = math.max(now - (tonumber(meta.seen) or now), 0)
  if gap > allowance then call('DEL', P .. 'pace') end
  set_meta('clock', (tonumber(meta.clock) or 0) + math.min(gap, allowance / 2))
  set_meta('seen', now)
  return tonumber(meta.clock)
end

-- A Redis that restarted, failed over or was emptied may have forgotten leases. Nothing is granted
-- until their owners have had time to reassert them, and a reconcile has restored what is done.
local function notice_amnesia()
  local info = redis.pcall('INFO', 'server')
  local server = type(info) == 'string' and string.match(info, 'run_id:(%x+)') or 'unknown'
  if meta.server == server then return end
  if not meta.server or OPEN[meta.state] then
    set_meta('grants_after', now + 3000)
    set_meta('amnesia', now)
    set_meta('dirty', now)
  end
  set_meta('server', server)
end

local function alive(consumer)
  local deadline = call('ZSCORE', P .. 'beats', consumer)
  return deadline and tonumber(deadline) >= (tonumber(meta.clock) or 0)
end

local function stale_at(clock) return call('ZRANGEBYSCORE', P .. 'beats', '-inf', '(' .. whole(clock)) end

-- A lease is "<consumer> <token>". Tokens rise with each `begin` that a consumer calls.
local function owner(lease)
  local consumer, token = string.match(lease, '^(.*) (%d+)$')
  return consumer, tonumber(token)
end

local function unlease(shard, consumer)
  call('HDEL', P .. 'leases', shard)
  call('SREM', P .. 'held:' .. consumer, shard)
  call('ZREM', P .. 'stragglers', shard)
end

local function lose(shard, consumer)
  unlease(shard, consumer)
  call('HINCRBY', P .. 'losses', shard, 1)
  stat('retries:lost')
end

local function each_lease(consumer, action)
  for _, shard in ipairs(call('SMEMBERS', P .. 'held:' .. consumer)) do
    local lease = call('HGET', P .. 'leases', shard)
    if lease and owner(lease) == consumer then
      action(shard, consumer, select(2, owner(lease)))
    else
      call('SREM', P .. 'held:' .. consumer, shard)
    end
  end
end

local function add_counts(sums, counts, sign)
  if not counts or counts == '' or counts == '{}' then return end
  for name, amount in pairs(cjson.decode(counts)) do sums[name] = (sums[name] or 0) + sign * amount end
end

local function apply_counts(key, sums)
  for name, amount in pairs(sums) do
    local fits = call('HEXISTS', P .. key, name) == 1 or call('HLEN', P .. key) < 64
    if fits then call('HINCRBYFLOAT', P .. key, name, string.format('%.17g', amount)) end
  end
end

-- Back to never tried.
local function forget(shard)
  local sums = {}
  add_counts(sums, call('HGET', P .. 'done', shard), -1)
  apply_counts('counts', sums)
  for _, key in ipairs({'done', 'failed', 'history', 'losses'}) do call('HDEL', P .. key, shard) end
  for _, key in ipairs({'queued', 'raced'}) do call('SREM', P .. key, shard) end
  call('ZREM', P .. 'slowest', shard)
  call('DEL', P .. 'pace')
end

local function keep_shard_log(shard, text)
  call('HSET', P .. 'logs', 'shard:' .. shard, text)
  call('ZADD', P .. 'log_ages', now, 'shard:' .. shard)
end

local function trim_logs()
  for _, name in ipairs(call('ZRANGE', P .. 'log_ages', 0, -1001)) do
    call('HDEL', P .. 'logs', name)
    call('ZREM', P .. 'log_ages', name)
  end
end

local function too_many_failed()
  return meta.allowed ~= nil and call('HLEN', P .. 'failed') > tonumber(meta.allowed)
    or meta.allowed_rows ~= nil and tonumber(call('HGET', P .. 'counts', 'rows_failed') or 0) > tonumber(meta.allowed_rows)
end

-- Reconciles list the whole store, so they rest in between, unless the run may have just ended.
local function reconcile_wanted()
  if not meta.synced then return true end
  local settled = call('HLEN', P .. 'done') + call('HLEN', P .. 'failed')
  local is_listed = not meta.list_open -- or else the step before may yet add to it
  local ending = OPEN[meta.state] and (is_listed and settled >= tonumber(meta.total) or too_many_failed())
    or meta.state == 'running' and is_listed and settled >= tonumber(meta.total) - tonumber(meta.held)
  if ending then return now - tonumber(meta.synced) > 10 end
  return (meta.dirty or meta.reconciling) ~= nil and now >= tonumber(meta.next_reconcile)
end

local function needs_reconcile()
  return reconcile_wanted() and call('EXISTS', P .. 'lock:reconcile') == 0
end

local KEYS_OF_A_RUN = {
  'meta', 'shards', 'done', 'queued', 'failed', 'leases', 'history', 'losses', 'counts', 'stats', 'samples',
  'pace', 'consumers', 'beats', 'beat_times', 'spent', 'orders', 'restarts', 'waiting', 'stragglers', 'raced',
  'offers', 'claims', 'suspects', 'quarantine', 'refunds', 'refunded', 'events', 'logs', 'log_ages', 'machines',
  'lanes', 'lane_times', 'slowest', 'lent', 'hindered',
}

local RUNS = 'shardfleet:runs'

-- A run's keys expire a week after the last heartbeat or reconcile. New keys need telling, so this is repeated:
-- once a second while the run is open, unless it is `urgent`.
local function age_keys(urgent)
  if OPEN[meta.state] and not urgent and now - tonumber(meta.aged or 0) < 1000 then return end
  set_meta('aged', now)
  if not meta.active then set_meta('active', now) end
  local deadline = whole(tonumber(meta.active) + KEEP_MS)
  for _, key in ipairs(KEYS_OF_A_RUN) do call('PEXPIREAT', P .. key, deadline) end
  for _, consumer in ipairs(call('ZRANGE', P .. 'beats', 0, -1)) do
    call('PEXPIREAT', P .. 'held:' .. consumer, deadline)
  end
  if meta.active == whole(now) then call('PEXPIRE', RUNS, KEEP_MS) end
end

local function keep_alive(urgent)
  set_meta('active', now)
  age_keys(urgent)
end

-- Keys that a run made in its last second before a crash were never told to expire.
local function bury_abandoned_runs()
  for _, run in ipairs(call('ZRANGEBYSCORE', RUNS, 'inf', 'inf')) do
    if call('HEXISTS', 'shardfleet:' .. run .. ':meta', 'state') == 0 then
      for _, key in ipairs(KEYS_OF_A_RUN) do call('UNLINK', 'shardfleet:' .. run .. ':' .. key) end
      call('ZREM', RUNS, run)
    end
  end
end

local function set_state(state, reason)
  if meta.state ~= state then
    event(state, 'The run is ' .. state .. '.')
    set_meta('state_at', now)
    call('DEL', P .. 'pace')
  end
  set_meta('state', state)
  if reason then set_meta('reason', reason) else drop_meta('reason') end
  call('ZREMRANGEBYSCORE', RUNS, 0, now)
  call('ZADD', RUNS, OPEN[state] and 'inf' or whole(now + KEEP_MS), ARGV[1])
  bury_abandoned_runs()
  keep_alive(true)
end
